// rankherd-serve is the driver of `rankherd serve` and `rankherd chat`. It starts a rollout and the
// conversation host, which answers OpenAI's API, and relays between them until it is cancelled.
#include <algorithm>

#include "actors/programs.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "job/job_file.h"
#include "rankherd/wire/run_request.pb.h"
#include "runtime/agent_link.h"
#include "training/conversations/conversation_link.h"
#include "training/roles/rollout_role.h"

namespace rankherd {
namespace {

// The KV cache holds a sequence of this length, or of the model's context length if that is less,
// even if rollout.memory_fraction allows less.
constexpr int64_t kLeastContextTokens = 4096;
// The weights are compared with their checksums this often. A server that has worked for so long
// also has its count of restarts reset.
constexpr absl::Duration kCheckPeriod = absl::Minutes(1);

// Returns the most tokens that a request's prompt and completion may have together.
absl::StatusOr<int64_t> ContextTokensOf(const ActorGroup<builtin::Rollout>& rollout,
                                        const v1::JobSpec& spec, const ModelConfig& config) {
  RH_ASSIGN(const std::vector<wire::StepReply> replies,
            rollout.Broadcast(builtin::Rollout::kStep, wire::StepRequest()).Get());
  int64_t tokens = std::min(config.max_positions,
                            config.ropes.front().short_positions.value_or(config.max_positions));
  for (size_t rank = 0; rank < replies.size(); rank += RolloutMesh(spec).tp)
    tokens = std::min(tokens, replies[rank].cache_tokens());
  return tokens;
}

// Returns the settings of the class Serving in python/rankherd/_conversations/serving.py.
nlohmann::json ServingSettings(const wire::ServeRequest& request, const JobInputs& inputs,
                               int64_t context_tokens) {
  const v1::JobSpec& spec = request.job();
  const wire::Sampling sampling = SettingsOf(SamplingOf(spec), inputs.stop_tokens());
  return {{"name", spec.name()},
          {"host", request.host()},
          {"port", request.port()},
          {"tls_certificate", request.tls_certificate()},
          {"tls_key", request.tls_key()},
          {"token", AgentLink::Current()->assignment().token()},
          {"context_tokens", context_tokens},
          {"max_prompt_tokens", spec.data().max_prompt_tokens()},
          {"sampling", nlohmann::json::parse(ToJson(sampling))}};
}

absl::Status RunServer(Job& job) {
  wire::ServeRequest request;
  if (!request.ParseFromString(job.argument()))
    return Invalid("only `rankherd serve` starts this driver");
  const v1::JobSpec& spec = request.job();
  // Each attempt counts as a step, so that a second fault is not taken for a repeat of the first.
  const int step = job.attempt().number + 1;
  job.SetPhase(step, "start");
  RH_ASSIGN(JobInputs inputs,
            JobInputs::Load(spec, {.fetch_weights = true},
                            [&job](const std::string& line) { job.ShowProgress(line); }));
  RH_ASSIGN(const Gang gang,
            job.Spawn({.name = "rollout", .program = std::string(builtin::kModelWorker)}));
  // LongRoPE keeps its short factors unless the user has asked for prompts that need the long ones.
  wire::ModelSource model = inputs.model();
  if (spec.data().max_prompt_tokens() < kUnlimitedTokens)
    model.set_longest_sequence(spec.data().max_prompt_tokens());
  const ModelConfig config = ForSequencesUpTo(inputs.config(), model.longest_sequence());
  RH_ASSIGN(const ActorGroup<builtin::Rollout> rollout,
            StartLoneRollout(job, spec, gang, model,
                             std::min(kLeastContextTokens, config.max_positions)));
  RH_ASSIGN(const int64_t context_tokens, ContextTokensOf(rollout, spec, config));
  GenerationService service(rollout, spec, gang.device() == "cuda");
  RH_ASSIGN(std::vector<std::string> texts, inputs.TokenTexts());
  service.SetTokenTexts(std::move(texts));

  RH_ASSIGN(const std::unique_ptr<ConversationLink> link,
            ConversationLink::Start(job, spec, /*copies=*/""));
  link->Supply(service);
  const nlohmann::json settings = {{"chat", inputs.ChatSettings(spec)},
                                   {"serving", ServingSettings(request, inputs, context_tokens)}};
  RH_ASSIGN(const std::string url, link->Attach(settings));
  job.SetPhase(step, "serve");
  job.Say(absl::StrCat("serving ", spec.name(), " at ", url, ", with a context of ",
                       Count(context_tokens, "token")));
  RH_TRY(ReplaceFile(request.url_file(), url));
  while (!link->breakdown().WaitFor(kCheckPeriod)) {
    RH_TRY(rollout.Broadcast(builtin::Rollout::kCheck, wire::Nothing()).Get());
    // This changes nothing, but is diagnosed as a hang if the link no longer relays.
    RH_TRY(link->Attach(settings));
    job.ReportCheckpoint();
  }
  return link->breakdown().Get().status();
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunServer); }
