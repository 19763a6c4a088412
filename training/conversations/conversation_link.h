// ConversationLink is the driver's connection to the conversation host, which runs episodes or
// answers OpenAI's API. It passes the host's requests for completions to the generation service
// from its own thread, so that they go on whatever the driver's main thread is doing.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "actors/conversation.h"
#include "common/mailbox.h"
#include "nlohmann/json.hpp"
#include "rankherd/driver.h"
#include "runtime/client/promise.h"
#include "training/roles/generation_service.h"

namespace rankherd {

// Call the public methods only on the driver's main thread.
class ConversationLink {
 public:
  // An OnFailure is told of an episode that has failed, on the link's thread. If it returns an
  // error, the episode's group is cancelled and its future gets that error.
  using OnFailure = std::function<absl::Status(v1::Error)>;

  // Starts the conversation actor, and has its host load the user's code that `job.episode` names.
  // `copies` is the folder with the copies of the job's files.
  static absl::StatusOr<std::unique_ptr<ConversationLink>> Start(Job& job, const v1::JobSpec& spec,
                                                                 const std::string& copies);
  ~ConversationLink() { tasks_->Close(); }

  // Returns the schemas of the episodes' tools as JSON, or "" if there are none.
  const std::string& tools_json() const { return tools_json_; }

  // Has the host load the tokenizer, and listen if it serves the API. Returns the API's base URL.
  // python/rankherd/_conversations/host.py describes the settings.
  absl::StatusOr<std::string> Attach(const nlohmann::json& settings);
  // From now on, `service` answers the host's requests. It must outlive the link.
  void Supply(GenerationService& service);

  // Sends a message, and returns the future of its answer.
  Future<wire::FromHost> Ask(wire::ToHost message, OnFailure on_failure = nullptr);
  void Tell(wire::ToHost message);
  void Inject(const Drills& drills);

  // Returns a future that fails once the host or the rollout has, and that never succeeds.
  Future<bool> breakdown() const { return breakdown_.future(); }

 private:
  struct Question {
    Promise<wire::FromHost> answer;
    OnFailure on_failure;
  };
  using Tasks = Mailbox<std::function<void()>>;

  ConversationLink(ActorGroup<builtin::Conversation> actor, int attempt)
      : actor_(std::move(actor)), attempt_(attempt), thread_(&ConversationLink::Relay, this) {}

  // The remaining methods run on the link's thread.
  void Relay();
  void Listen();
  void Handle(wire::FromHost message);
  void Generate(wire::FromHost& message);
  void Return(int64_t request, absl::StatusOr<wire::Completion> output, bool is_final);
  void Withdraw(int64_t question, const absl::Status& reason);
  void Queue(const wire::ToHost& message);
  void Flush();
  void BreakDown(const absl::Status& failure);

  const ActorGroup<builtin::Conversation> actor_;
  const int attempt_;
  const std::shared_ptr<Tasks> tasks_ = std::make_shared<Tasks>();
  const Promise<bool> breakdown_{"converse"};

  // These belong to the main thread.
  std::string tools_json_;
  int64_t next_question_ = 1;

  // These belong to the link's thread.
  std::map<int64_t, Question> questions_;
  GenerationService* service_ = nullptr;
  // The host's requests that came before Supply().
  std::vector<wire::FromHost> early_;
  // The service's id of each of the host's unfinished requests.
  std::map<int64_t, int64_t> requests_;
  wire::HostMessages unsent_;
  size_t unsent_bytes_ = 0;
  absl::Status failure_;

  std::jthread thread_;
};

}  // namespace rankherd
