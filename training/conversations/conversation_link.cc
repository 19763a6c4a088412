#include "training/conversations/conversation_link.h"

#include <algorithm>
#include <utility>

#include "actors/programs.h"
#include "common/actor_names.h"
#include "common/durations.h"
#include "common/redactor.h"
#include "common/status.h"
#include "common/text.h"
#include "common/variables.h"
#include "google/protobuf/json/json.h"
#include "job/job_secrets.h"
#include "job/schema/free_form.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

// A call takes no further message once it has this many bytes, which only images can reach.
constexpr size_t kFullCallBytes = 64 << 20;
// The host may be busy for a while with its imports.
constexpr int64_t kLeastPatienceSeconds = 20;

// Returns the settings of the class Code in python/rankherd/_conversations/user_hosts.py, or null.
nlohmann::json CodeOf(const v1::JobSpec& spec) {
  if (!spec.has_episode()) return nullptr;
  const v1::JobSpec::Episode& episode = spec.episode();
  nlohmann::json rewards = nlohmann::json::array();
  for (const v1::JobSpec::Reward& reward : spec.reward()) {
    if (!reward.has_python()) continue;
    rewards.push_back({{"target", reward.python()},
                       {"kwargs", JsonWithSecrets(FreeFormJson(reward, "kwargs"))},
                       {"timeout", absl::ToDoubleSeconds(DurationOf(reward.timeout()))}});
  }
  return {{"interpreter", spec.interpreter()},
          {"tools", std::vector<std::string>(episode.tools().begin(), episode.tools().end())},
          {"environment", episode.environment()},
          {"program", episode.program()},
          {"rewards", rewards},
          {"has_rewards", !spec.reward().empty() || spec.has_driver()},
          {"workers", episode.workers()},
          {"timeout", absl::ToDoubleSeconds(DurationOf(episode.timeout()))},
          {"import_timeout", absl::ToDoubleSeconds(DurationOf(spec.timeouts().startup()))}};
}

}  // namespace

absl::StatusOr<std::unique_ptr<ConversationLink>> ConversationLink::Start(
    Job& job, const v1::JobSpec& spec, const std::string& copies) {
  const std::string role(kConversationRole);
  RH_ASSIGN(const Gang gang, job.Spawn({.name = role,
                                        .program = std::string(builtin::kConversationWorker),
                                        .slotless_size = 1}));
  wire::ConversationConfig config;
  config.set_copies(copies);
  config.mutable_patience()->set_seconds(
      std::max(spec.timeouts().progress().seconds(), kLeastPatienceSeconds));
  RH_ASSIGN(auto actor, gang.Create<builtin::Conversation>(role, config).Get());
  std::unique_ptr<ConversationLink> link(
      new ConversationLink(std::move(actor), job.attempt().number));
  wire::ToHost load;
  load.set_load_json(nlohmann::json{{"attempt", job.attempt().number},
                                    {"code", CodeOf(spec)},
                                    {"secrets", Redactor(SecretsOfThisProcess(spec)).Patterns()}}
                         .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  RH_ASSIGN(const wire::FromHost loaded, link->Ask(std::move(load)).Get());
  link->tools_json_ = loaded.answer_json();
  return link;
}

absl::StatusOr<std::string> ConversationLink::Attach(const nlohmann::json& settings) {
  wire::ToHost attach;
  attach.set_attach_json(settings.dump());
  RH_ASSIGN(const wire::FromHost attached, Ask(std::move(attach)).Get());
  return nlohmann::json::parse(attached.answer_json()).get<std::string>();
}

void ConversationLink::Supply(GenerationService& service) {
  tasks_->Push([this, &service] {
    service_ = &service;
    for (wire::FromHost& message : std::exchange(early_, {})) Handle(std::move(message));
  });
}

Future<wire::FromHost> ConversationLink::Ask(wire::ToHost message, OnFailure on_failure) {
  const int64_t id = next_question_++;
  message.set_id(id);
  // The task runs only while the link exists, even if the future outlives the link.
  const Promise<wire::FromHost> answer("converse", [this, tasks = tasks_, id] {
    tasks->Push([this, id] { Withdraw(id, absl::CancelledError()); });
  });
  tasks_->Push([this, answer, message = std::move(message), on_failure = std::move(on_failure)] {
    if (!failure_.ok()) return answer.Fail(failure_);
    questions_.emplace(message.id(), Question{answer, on_failure});
    Queue(message);
  });
  return answer.future();
}

void ConversationLink::Tell(wire::ToHost message) {
  tasks_->Push([this, message = std::move(message)] { Queue(message); });
}

void ConversationLink::Inject(const Drills& drills) {
  tasks_->Push([this, drills] { unsent_.mutable_drills()->MergeFrom(drills); });
}

void ConversationLink::Relay() {
  DoNotCountAsCaller();
  Listen();
  for (auto tasks = tasks_->Take(); !tasks.empty(); tasks = tasks_->Take()) {
    for (const std::function<void()>& task : tasks) task();
    Flush();
  }
  BreakDown(absl::CancelledError("the driver has ended"));
}

void ConversationLink::Listen() {
  const Future<wire::HostMessages> call =
      actor_.Call(0, builtin::Conversation::kReceive, wire::Nothing());
  // actors/conversation.h explains these counts.
  Vitals::Get().CountReply();
  const auto read = [this, call] {
    const absl::StatusOr<wire::HostMessages> messages = call.Get();
    if (!messages.ok()) return BreakDown(messages.status());
    Listen();
    for (const std::string& json : messages->json()) {
      wire::FromHost message;
      const absl::Status parsed = google::protobuf::json::JsonStringToMessage(json, &message);
      if (!parsed.ok()) {
        return BreakDown(absl::InternalError(
            absl::StrCat("the conversation host sent unreadable JSON: ", parsed.message())));
      }
      if (message.attempt() == attempt_) Handle(std::move(message));
    }
  };
  call.OnReady([tasks = tasks_, read] {
    Vitals::Get().CountCall();
    tasks->Push(read);
  });
}

void ConversationLink::Handle(wire::FromHost message) {
  if (message.has_generate() || message.has_abort()) return Generate(message);
  if (message.has_error()) {
    v1::Error& error = *message.mutable_error();
    if (error.kind() == v1::Error::INVALID_JOB)
      return BreakDown(ToStatus(error, absl::StatusCode::kInvalidArgument));
    BlameActor(error, kConversationRole, /*rank=*/0, "its host");
    return BreakDown(ToStatus(error));
  }
  const auto question = questions_.find(message.id());
  if (question == questions_.end()) return;
  if (message.has_episode_failure()) {
    const absl::Status verdict = question->second.on_failure(message.episode_failure());
    if (!verdict.ok()) Withdraw(message.id(), verdict);
    return;
  }
  questions_.extract(question).mapped().answer.Set(std::move(message));
}

void ConversationLink::Generate(wire::FromHost& message) {
  const int64_t id = message.id();
  if (service_ == nullptr) {
    early_.push_back(std::move(message));
  } else if (message.has_generate()) {
    requests_[id] = service_->Stream(
        std::move(*message.mutable_generate()), message.conversation(),
        [this, tasks = tasks_, id](absl::StatusOr<wire::Completion> output, bool is_final) {
          tasks->Push([this, id, output = std::move(output), is_final]() mutable {
            Return(id, std::move(output), is_final);
          });
        });
  } else if (const auto request = requests_.extract(id)) {
    service_->Abort(request.mapped());
  }
}

void ConversationLink::Return(int64_t request, absl::StatusOr<wire::Completion> output,
                              bool is_final) {
  if (!requests_.contains(request)) return;
  if (is_final) requests_.erase(request);
  // After any other error, the host keeps the request, and repeats it to the next driver.
  if (!output.ok() && !absl::IsOutOfRange(output.status())) return BreakDown(output.status());
  wire::ToHost message;
  message.set_id(request);
  message.mutable_output()->set_is_final(is_final);
  if (output.ok()) {
    *message.mutable_output()->mutable_completion() = *std::move(output);
  } else {
    message.mutable_output()->set_refusal(output.status().message());
  }
  Queue(message);
}

void ConversationLink::Withdraw(int64_t question, const absl::Status& reason) {
  const auto removed = questions_.extract(question);
  if (removed.empty()) return;
  removed.mapped().answer.Fail(reason);
  wire::ToHost message;
  message.set_id(question);
  message.set_cancel(true);
  Queue(message);
}

void ConversationLink::Queue(const wire::ToHost& message) {
  unsent_.add_json(ToJson(message));
  unsent_bytes_ += unsent_.json().rbegin()->size();
  if (unsent_bytes_ >= kFullCallBytes) Flush();
}

void ConversationLink::Flush() {
  if (unsent_.json().empty() && unsent_.drills().empty()) return;
  unsent_bytes_ = 0;
  const Future<wire::Nothing> call =
      actor_.Call(0, builtin::Conversation::kSend, std::exchange(unsent_, {}));
  call.OnReady([this, tasks = tasks_, call] {
    tasks->Push([this, call] {
      if (const auto sent = call.Get(); !sent.ok()) BreakDown(sent.status());
    });
  });
}

void ConversationLink::BreakDown(const absl::Status& failure) {
  if (!failure_.ok()) return;
  failure_ = failure;
  breakdown_.Fail(failure);
  for (const auto& [id, question] : std::exchange(questions_, {})) question.answer.Fail(failure);
}

}  // namespace rankherd
