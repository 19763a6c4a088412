#include "training/data/inputs.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "job/checks/layout_check.h"
#include "job/files/data_files.h"
#include "job/files/python_code.h"
#include "job/gangs.h"
#include "job/schema/free_form.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "re2/re2.h"
#include "storage/weight_files.h"
#include "training/data/pinned_files.h"

namespace rankherd {
namespace {

constexpr int64_t kMaxPixelsPerCall = 1 << 25;

// Returns what the job's built-in rewards need as each row's answer: "number", "any" or "none".
std::string_view AnswerNeeded(const v1::JobSpec& job) {
  std::string_view needed = "none";
  for (const v1::JobSpec::Reward& term : job.reward()) {
    if (term.builtin() == "gsm8k") return "number";
    if (term.builtin() == "exact" ||
        RE2(term.pattern()).NamedCapturingGroups().contains("answer")) {
      needed = "any";
    }
  }
  return needed;
}

std::string_view KeyOf(Split split) {
  return split == Split::kTrain ? "data.train" : "data.validation";
}

Paths FilesOf(Split split, const v1::JobSpec& job) {
  return split == Split::kTrain ? TrainFiles(job) : ValidationFiles(job);
}

// Returns the fields of the class Vision in python/rankherd/_data/images.py, or null for a
// text-only model. If the job sets only one of min_pixels and max_pixels, the model's value for the
// other is moved so that the two do not conflict.
nlohmann::json VisionForHelper(const ModelConfig& config, const v1::JobSpec::Data& data) {
  if (!config.vision) return nullptr;
  const VisionConfig& vision = *config.vision;
  const int64_t most = data.has_max_pixels()
                           ? data.max_pixels()
                           : std::max<int64_t>(vision.images.max_pixels, data.min_pixels());
  return {{"token_side", vision.token_side()},
          {"min_pixels",
           data.has_min_pixels() ? data.min_pixels() : std::min(vision.images.min_pixels, most)},
          {"max_pixels", most},
          {"start_token", vision.start_token},
          {"image_token", vision.image_token},
          {"end_token", vision.end_token}};
}

Demonstration DemonstrationIn(const nlohmann::json& sequence) {
  Demonstration found = {sequence["tokens"], std::vector<bool>(sequence["tokens"].size())};
  for (const nlohmann::json& run : sequence["trained"])
    std::fill(found.mask.begin() + run[0].get<int>(), found.mask.begin() + run[1].get<int>(), true);
  return found;
}

Prompt PromptIn(const nlohmann::json& row) {
  if (row.contains("demonstrations")) {
    Prompt prompt = {.row = row["row"]};
    std::ranges::transform(row["demonstrations"], std::back_inserter(prompt.demonstrations),
                           DemonstrationIn);
    return prompt;
  }
  Prompt prompt = {.row = row["row"],
                   .tokens = row["tokens"],
                   .answer = row["answer"],
                   .source = row["source"],
                   .context_json = row["context"]};
  for (const nlohmann::json& image : row["images"]) {
    prompt.images.push_back(
        {.start = image["start"], .rows = image["rows"], .columns = image["columns"]});
    absl::Base64Unescape(image["pixels"].get_ref<const std::string&>(),
                         &prompt.images.back().pixels);
  }
  return prompt;
}

bool NamesAModel(const RoleSpec& role) {
  return role.kind == RoleSpec::Kind::kPolicy || !role.model.empty();
}

const std::string& ModelOf(const RoleSpec& role, const v1::JobSpec& job) {
  return role.model.empty() ? job.model() : role.model;
}

// Puts the key in front of a complaint about a role's own model.
absl::Status AboutModelOf(const RoleSpec& role, const absl::Status& status) {
  if (role.model.empty() || !absl::IsInvalidArgument(status)) return status;
  return Invalid(role.key, ".model: ", absl::StripPrefix(status.message(), "model: "));
}

// Returns what must agree for two models to take the same prompts with images.
std::vector<int64_t> ImageInputOf(const ModelConfig& config) {
  if (!config.vision) return {};
  return {config.vision->token_side(), config.vision->image_token,
          config.ropes.front().coordinates};
}

}  // namespace

std::string JobInputs::DateForTemplates(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%S", time, absl::LocalTimeZone());
}

std::string JobInputs::Pinned(const std::string& path) const { return PinnedPath(copies_, path); }

std::string JobInputs::WithOriginalPaths(std::string_view text) const {
  return absl::StrReplaceAll(text, {{copies_, ""}});
}

absl::Status JobInputs::CheckPaths(const v1::JobSpec& job, const std::string& copies) {
  for (const Split split : {Split::kTrain, Split::kValidation}) {
    for (const std::string& file : FilesOf(split, job)) {
      if (!Exists(PinnedPath(copies, file)))
        return Invalid(KeyOf(split), ": there is no file ", file);
    }
  }
  if (job.has_interpreter() && access(job.interpreter().c_str(), X_OK) != 0)
    return Invalid("interpreter: there is no program ", job.interpreter(),
                   "; give its path, or a name that is in PATH");
  for (const auto& [key, file] : CodeFiles(job)) {
    if (!Exists(PinnedPath(copies, file))) return Invalid(key, ": there is no Python file ", file);
  }
  if (const auto file = TemplateFile(job);
      file && (!Exists(PinnedPath(copies, *file)) || Exists(*file + "/.")))
    return Invalid("data.chat_template must be auto, none or a file, and there is no file ", *file);
  return absl::OkStatus();
}

absl::StatusOr<JobInputs> JobInputs::Load(const v1::JobSpec& job, const Options& options,
                                          PythonProcess::OnProgress on_progress) {
  RH_ASSIGN(PythonProcess helper, StartHelper(options.copies, std::move(on_progress)));
  return LoadWith(std::move(helper), job, options);
}

absl::StatusOr<PythonProcess> JobInputs::StartHelper(const std::string& copies,
                                                     PythonProcess::OnProgress on_progress) {
  const DeclaredWait wait(DeclaredWait::Limit::kStartup, "starting Python");
  const auto show = [copies, on_progress = std::move(on_progress)](const std::string& line) {
    on_progress(absl::StrReplaceAll(line, {{copies, ""}}));
  };
  return PythonProcess::StartHelper(show, copies);
}

absl::StatusOr<JobInputs> JobInputs::LoadWith(PythonProcess helper, const v1::JobSpec& job,
                                              const Options& options) {
  const DeclaredWait wait(DeclaredWait::Limit::kStartup,
                          "reading the model's files and " + job.data().train());
  RH_TRY(CheckPaths(job, options.copies));
  JobInputs inputs(std::move(helper));
  inputs.copies_ = options.copies;
  inputs.date_ = options.date;
  inputs.downloaded_ = options.downloaded;
  // The weights are fetched last, so that a mistake in any other input is reported before a long
  // download.
  RH_TRY(inputs.ReadConfigs(job));
  if (job.policy().lora().has_adapter())
    RH_TRY(LocateAdapters(job.policy().lora().adapter(), WeightLayout(inputs.config())));
  RH_TRY(inputs.LoadData(job, options));
  const std::vector<RoleSpec> roles = ModelRoles(job);
  for (const RoleSpec& role : roles) {
    if (!role.model.empty()) RH_TRY(AboutModelOf(role, inputs.PrepareReader(job, role, options)));
  }
  for (const RoleSpec& role : roles) {
    if (!NamesAModel(role)) continue;
    const wire::ModelSource& source = inputs.models_.at(role.name);
    if (!options.fetch_weights && !source.hub_name().empty()) continue;
    RH_TRY(AboutModelOf(role, inputs.Fetch(role.name, ModelOf(role, job), /*weights=*/true)));
    RH_TRY(AboutModelOf(
        role,
        LocateWeights(source.folder(), WeightLayout(inputs.configs_.at(role.name))).status()));
  }
  return inputs;
}

absl::StatusOr<RoleConfigs> JobInputs::LoadConfigs(const v1::JobSpec& job) {
  JobInputs inputs(std::nullopt);
  RH_TRY(inputs.ReadConfigs(job));
  return std::move(inputs.configs_);
}

absl::Status JobInputs::ReadConfigs(const v1::JobSpec& job) {
  for (const RoleSpec& role : ModelRoles(job)) {
    if (NamesAModel(role))
      RH_TRY(AboutModelOf(role, Fetch(role.name, ModelOf(role, job), /*weights=*/false)));
    absl::StatusOr<ModelConfig> config =
        ReadModelConfig(model(NamesAModel(role) ? role.name : "policy").folder(), role.head);
    RH_TRY(AboutModelOf(role, config.status()));
    configs_[role.name] = ForTraining(*std::move(config), role.parts);
  }
  return CheckLayouts(job, configs_);
}

absl::Status JobInputs::Fetch(const std::string& role, const std::string& model, bool weights) {
  wire::ModelSource& source = models_[role];
  if (fs::path(model).is_absolute()) {
    source.set_folder(model);
    return Exists(model) ? absl::OkStatus() : Invalid("model: there is no folder ", model);
  }
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "downloading " + model);
  // The helper takes long to load the hub's library, so a restarted driver does without it.
  source.set_folder(downloaded_[role]);
  if (!Exists(source.folder())) {
    downloaded_[role].clear();
    RH_ASSIGN(
        const nlohmann::json folder,
        Ask("download", {{"name", model}, {"revision", source.revision()}, {"weights", weights}}));
    source.set_folder(folder.get<std::string>());
  }
  source.set_hub_name(model);
  // The Hugging Face cache names each snapshot folder after its commit hash.
  source.set_revision(fs::path(source.folder()).filename().string());
  return absl::OkStatus();
}

absl::Status JobInputs::PrepareReader(const v1::JobSpec& job, const RoleSpec& role,
                                      const Options& options) {
  const ModelConfig& own = configs_.at(role.name);
  if (int64_t{job.data().max_prompt_tokens()} + job.rollout().max_new_tokens() >
          own.max_positions &&
      own.max_positions < config().max_positions) {
    notices_.push_back(absl::StrCat(role.key, ".model was made for ", own.max_positions,
                                    " tokens, and the job's samples may be longer"));
  }
  nlohmann::json request = {{"model", model(role.name).folder()}, {"vocab_size", own.vocab_size}};
  if (role.kind == RoleSpec::Kind::kRewardModel) {
    request.update({{"role", role.name},
                    {"data", nlohmann::json::parse(ToJson(job.data()))},
                    {"date", options.date},
                    {"has_images", config().vision.has_value()}});
    return Ask("load_reward_model", std::move(request)).status();
  }
  const std::string reader = role.is_trained() ? "a critic" : "a frozen model";
  if (ImageInputOf(own) != ImageInputOf(config()))
    return Invalid(reader, " must read images as the policy does, or like it read only text");
  request["reader"] = reader;
  return Ask("check_vocabulary", std::move(request)).status();
}

absl::Status JobInputs::LoadData(const v1::JobSpec& job, const Options& options) {
  RH_ASSIGN(const nlohmann::json stop_tokens, Ask("load_tokenizer", {{"model", model().folder()}}));
  stop_tokens.get_to(stop_tokens_);
  if (const std::optional<VisionConfig>& vision = config().vision) {
    const int64_t most_pixels =
        job.data().max_prompt_tokens() * vision->token_side() * vision->token_side();
    prompts_per_call_ = std::max<int64_t>(1, kMaxPixelsPerCall / most_pixels);
  }
  if (!config().vision && (job.policy().freeze_vision() || job.data().has_min_pixels() ||
                           job.data().has_max_pixels())) {
    notices_.emplace_back(
        "the model reads no images, so policy.freeze_vision and the limits on pixels have no "
        "effect");
  }
  if (const std::optional<int64_t>& positions = config().ropes.front().short_positions;
      positions && MostPositions(job) > *positions) {
    notices_.push_back(absl::StrCat("a sequence may have more than ", *positions,
                                    " tokens, so all sequences get LongRoPE's long factors"));
  }
  if (stop_tokens_.empty() && HasRollout(job) && !job.rollout().ignore_eos()) {
    notices_.emplace_back(
        "the model names no end-of-sequence token, so every response runs to its limit");
  }
  if (TrainFiles(job).empty()) return absl::OkStatus();
  RH_ASSIGN(train_count_, LoadPrompts(Split::kTrain, job, options));
  if (!job.data().has_validation()) return absl::OkStatus();
  RH_ASSIGN(validation_count_, LoadPrompts(Split::kValidation, job, options));
  return absl::OkStatus();
}

nlohmann::json JobInputs::DataSection(const v1::JobSpec& job) const {
  nlohmann::json section = nlohmann::json::parse(ToJson(job.data()));
  // The map is sent as JSON text, which keeps its keys in order on the way to the chat template.
  section["chat_template_kwargs"] = FreeFormJson(job.data(), "chat_template_kwargs");
  section["date"] = date_;
  if (const auto file = TemplateFile(job)) section["chat_template"] = Pinned(*file);
  return section;
}

nlohmann::json JobInputs::ChatSettings(const v1::JobSpec& job) const {
  return {{"folder", model().folder()},
          {"data", DataSection(job)},
          {"vocab_size", config().vocab_size},
          {"vision", VisionForHelper(config(), job.data())}};
}

absl::StatusOr<int> JobInputs::LoadPrompts(Split split, const v1::JobSpec& job,
                                           const Options& options) {
  const v1::JobSpec::Data& data = job.data();
  const Paths files = FilesOf(split, job);
  const int64_t new_tokens = HasRollout(job) ? job.rollout().max_new_tokens() : 0;
  nlohmann::json section = DataSection(job);
  if (!options.tools_json.empty()) section["tools"] = options.tools_json;
  Paths pinned;
  for (const std::string& file : files) pinned.push_back(Pinned(file));
  const std::map<std::string, std::string> columns(options.needs.columns().begin(),
                                                   options.needs.columns().end());
  nlohmann::json request = {{"split", KeyOf(split)},
                            {"files", pinned},
                            {"data", section},
                            {"vocab_size", config().vocab_size},
                            {"prompt_positions", config().max_positions - new_tokens}};
  if (!IsSupervised(job)) {
    request.update({{"columns_needed", columns},
                    {"single_turn", !job.has_driver() && !job.has_episode()},
                    {"answer_needed", AnswerNeeded(job)},
                    {"vision", VisionForHelper(config(), data)}});
  }
  RH_ASSIGN(const nlohmann::json loaded,
            Ask(IsSupervised(job) ? "load_demonstrations" : "load_prompts", std::move(request)));
  const int count = loaded["prompts"];
  const int overlong = loaded["overlong"];
  const int64_t longest = loaded["longest"].get<int64_t>() + new_tokens;

  const bool trains = split == Split::kTrain;
  if (trains) text_checksum_ = loaded["checksum"];
  if (loaded["own_template"].is_string()) own_template_ = loaded["own_template"].get<std::string>();
  const std::string dropped = absl::StrCat(
      data.overlong() == "drop" ? "dropped "
      : IsSupervised(job)       ? "cut the end off "
                                : "cut the start off ",
      Count(overlong,
            absl::StrCat(trains ? "" : "validation ", IsSupervised(job) ? "row" : "prompt")),
      " of more than ", data.max_prompt_tokens(), " tokens");
  if (count < (trains ? data.prompts_per_step() : 1)) {
    return Invalid(
        files.size() == 1 ? files.front() : KeyOf(split), " has ", Count(count, "usable row"),
        trains ? absl::StrCat(", and data.prompts_per_step is ", data.prompts_per_step()) : "",
        overlong > 0 ? "; " + dropped : "");
  }
  if (overlong > 0) notices_.push_back(dropped);
  for (const nlohmann::json& notice : loaded["notices"])
    notices_.push_back(WithOriginalPaths(notice.get<std::string>()));
  if (longest > config().max_positions) {
    notices_.push_back(absl::StrCat(trains ? "a sample" : "a validation sample", " may reach ",
                                    longest, " tokens, and the model was made for ",
                                    config().max_positions));
  }
  return count;
}

absl::StatusOr<std::vector<Prompt>> JobInputs::Prompts(Split split,
                                                       const std::vector<int>& indices) {
  std::vector<Prompt> prompts;
  while (prompts.size() < indices.size()) {
    const std::span<const int> rest = std::span(indices).subspan(prompts.size());
    RH_ASSIGN(const nlohmann::json rows,
              Ask("prompts", {{"split", KeyOf(split)},
                              {"indices", rest.first(std::min(rest.size(), prompts_per_call_))}}));
    std::ranges::transform(rows, std::back_inserter(prompts), PromptIn);
    ReportProgress();
  }
  return prompts;
}

absl::StatusOr<std::vector<std::string>> JobInputs::Decode(
    const std::vector<std::span<const int32_t>>& sequences) {
  RH_ASSIGN(const nlohmann::json texts, Ask("decode", {{"sequences", sequences}}));
  return texts.get<std::vector<std::string>>();
}

absl::StatusOr<std::vector<std::vector<int32_t>>> JobInputs::Encode(
    const std::vector<std::string>& texts) {
  RH_ASSIGN(const nlohmann::json tokens, Ask("encode", {{"texts", texts}}));
  return tokens.get<std::vector<std::vector<int32_t>>>();
}

absl::StatusOr<std::vector<std::vector<int32_t>>> JobInputs::EncodeForScoring(
    const std::string& role, const wire::ScoreRequest::PromptGroup& group) {
  if (group.context_json().empty())
    return absl::OutOfRangeError("a reward model needs the prompt's context_json");
  std::vector<std::string> texts;
  std::vector<std::string> episodes;
  for (const wire::ScoreRequest::Response& response : group.responses()) {
    texts.push_back(response.text());
    episodes.push_back(response.episode_json());
  }
  RH_ASSIGN(const nlohmann::json tokens,
            Ask("encode_for_scoring", {{"role", role},
                                       {"row", group.row()},
                                       {"context", group.context_json()},
                                       {"responses", texts},
                                       {"episodes", episodes}}));
  ReportProgress();
  return tokens.get<std::vector<std::vector<int32_t>>>();
}

absl::StatusOr<std::vector<std::string>> JobInputs::TokenTexts() {
  RH_ASSIGN(const nlohmann::json encoded, Ask("token_texts", nlohmann::json::object()));
  std::vector<std::string> texts(encoded.size());
  for (size_t token = 0; token < texts.size(); ++token)
    absl::Base64Unescape(encoded[token].get_ref<const std::string&>(), &texts[token]);
  return texts;
}

absl::StatusOr<nlohmann::json> JobInputs::Ask(std::string_view operation,
                                              nlohmann::json arguments) {
  if (!helper_) {
    RH_ASSIGN(helper_, PythonProcess::StartHelper([](const std::string& /*line*/) {}));
  }
  absl::StatusOr<nlohmann::json> result = helper_->Call(operation, std::move(arguments));
  if (result.ok()) return result;
  if (absl::IsInvalidArgument(result.status()))
    return Invalid(WithOriginalPaths(result.status().message()));
  // A dead helper is reported as WORKER_CRASHED, so that the job recovers from it as from the crash
  // of any other process.
  const auto kind = helper_->IsAlive() ? v1::Error::ACTOR_EXCEPTION : v1::Error::WORKER_CRASHED;
  v1::Error error = MakeError(PythonProcess::KindOf(result.status(), kind),
                              Prefixed("its Python helper", result.status()).message());
  AddEvidence(error, "traceback", helper_->Traceback());
  return ToStatus(error);
}

}  // namespace rankherd
