#include "runtime/host/actor_host.h"

#include "common/log.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/exception.h"
#include "runtime/trace.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

class RelayedRendezvous final : public Rendezvous {
 public:
  RelayedRendezvous(AgentLink& link, std::string_view name, wire::Membership membership)
      : link_(link), name_(name), membership_(std::move(membership)) {}

  const std::string& name() const override { return name_; }
  int rank() const override { return membership_.rank(); }
  int size() const override { return membership_.size(); }
  int64_t epoch() const override { return membership_.epoch(); }

  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) override {
    wire::Request request;
    wire::Contribution& part = *request.mutable_contribution();
    part.set_group(name_);
    part.set_epoch(membership_.epoch());
    part.set_round(round_++);
    part.set_data(data);
    RH_ASSIGN(const wire::Response response, link_.Ask(request));
    const auto& gathered = response.gathered().data();
    return std::vector<std::string>(gathered.begin(), gathered.end());
  }

 private:
  AgentLink& link_;
  const std::string name_;
  const wire::Membership membership_;
  int64_t round_ = 0;
};

std::string_view MethodOf(const wire::CallHeader& call) {
  return call.has_create() ? "create" : std::string_view(call.method());
}

}  // namespace

void ActorHost::Run(const Envelope& call, const std::shared_ptr<Caller>& caller) {
  const TraceSpan span(call.header.role(), MethodOf(call.header));
  call_id_ = call.header.id();
  caller_ = caller.get();
  Vitals::Get().BeginCall(call.header.role(), MethodOf(call.header), call.header.gang_call());
  RH_LOG(kDebug, "call ", call_id_, " to ", call.header.role(), ".", MethodOf(call.header),
         " begins, with ", call.payload->size(), " bytes");
  // A cancelled call to several ranks still runs, because other ranks may have started it and
  // would wait for this rank in a collective.
  const bool dropped = call.header.gang_call() == 0 && cancelled();
  absl::StatusOr<std::string> result = "";
  bool deferred = false;
  const absl::Status thrown = Catch([&] {
    if (dropped) return;
    deferred = BeginDeferred(call, caller);
    if (!deferred) result = call.header.has_create() ? Create(call) : Invoke(call);
  });
  caller_ = nullptr;
  if (deferred) return Vitals::Get().EndCall(/*succeeded=*/true, /*replied=*/false);
  if (!thrown.ok()) result = thrown;
  const bool succeeded = result.ok();
  Envelope reply = Conclude(call.header, std::move(result), /*fatal=*/!thrown.ok());
  Vitals::Get().EndCall(succeeded);
  caller->Answer(std::move(reply));
}

bool ActorHost::BeginDeferred(const Envelope& call, const std::shared_ptr<Caller>& caller) {
  const auto hosted = actors_.find(call.header.role());
  if (hosted == actors_.end()) return false;
  const auto& methods = hosted->second.type->deferred_methods;
  const auto method = methods.find(call.header.method());
  if (method == methods.end()) return false;
  const auto handle = deferred_->Open(call.header, caller, method->second.limit);
  const absl::Status thrown =
      Catch([&] { method->second.begin(*hosted->second.actor, *call.payload, handle); });
  if (!thrown.ok()) {
    link_.ReportFault(Attributed(call.header, thrown));
    handle->Finish(thrown);
  }
  return true;
}

void ActorHost::SendDeferredReplies() {
  for (DeferredCalls::Finished& call : deferred_->TakeFinished()) {
    if (auto error = ErrorIn(call.reply.status()); error && call.overdue && call.stack) {
      AddEvidence(*error, "stack", call.stack());
      call.reply = ToStatus(*error);
    }
    Envelope reply = Conclude(call.header, std::move(call.reply), /*fatal=*/call.overdue);
    ReportProgress();
    Vitals::Get().CountReply();
    call.caller->Answer(std::move(reply));
  }
}

Envelope ActorHost::Conclude(const wire::CallHeader& call, absl::StatusOr<std::string> result,
                             bool fatal) {
  Envelope reply;
  reply.header.set_id(call.id());
  if (!result.ok()) {
    const absl::Status failure = Attributed(call, result.status());
    *reply.header.mutable_outcome() = ToOutcome(failure);
    if (fatal) {
      // This goes directly to the controller, because the driver may be blocked on another call.
      link_.ReportFault(failure);
    } else {
      // The driver sees only the first rank's error. Report each rank's error to the controller, so
      // that all failed ranks are named if the driver fails the job.
      wire::Report report;
      *report.mutable_returned() = reply.header.outcome().error();
      link_.Send(report);
    }
  }
  RH_LOG(kDebug, "call ", call.id(), " ends: ", absl::StatusCodeToString(result.status().code()));
  reply.payload = std::make_shared<std::string>(std::move(result).value_or(""));
  return reply;
}

void ActorHost::SendEarly(const google::protobuf::MessageLite& result) {
  if (caller_ == nullptr) return;
  Envelope early;
  early.header.set_id(call_id_);
  early.header.set_early(true);
  early.payload = std::make_shared<std::string>(result.SerializeAsString());
  caller_->replies().Push(std::move(early));
}

absl::StatusOr<std::string> ActorHost::Create(const Envelope& call) {
  const std::string& role = call.header.role();
  const auto type = types_.find(call.header.create());
  if (type == types_.end()) {
    return absl::NotFoundError(
        absl::StrCat("this program registers no actor type '", call.header.create(), "'"));
  }
  if (actors_.contains(role)) return absl::AlreadyExistsError("this worker already has that role");
  wire::Report report;
  report.set_role(role);
  link_.Send(report);
  const DeclaredWait wait(DeclaredWait::Limit::kStartup, "in its constructor");
  RH_LOG(kInfo, "creating ", role, "/", rank(), " on ", device());
  being_created_ = role;
  RH_ASSIGN(std::unique_ptr<Actor> actor, type->second.create(*this, *call.payload));
  actors_[role] = {&type->second, std::move(actor)};
  roles_.push_back(role);
  bequests_.erase(role);
  RH_LOG(kInfo, role, "/", rank(), " is ready");
  return "";
}

absl::StatusOr<std::string> ActorHost::Invoke(const Envelope& call) {
  const auto hosted = actors_.find(call.header.role());
  if (hosted == actors_.end()) return absl::NotFoundError("the actor has not been created");
  const auto& methods = hosted->second.type->methods;
  const auto method = methods.find(call.header.method());
  if (method == methods.end()) return absl::NotFoundError("its type registers no such method");
  return method->second(*hosted->second.actor, *call.payload);
}

absl::Status ActorHost::Attributed(const wire::CallHeader& call, const absl::Status& status) const {
  const bool bad_config = call.has_create() && absl::IsInvalidArgument(status);
  v1::Error error = ErrorIn(status).value_or(MakeError(
      bad_config ? v1::Error::INVALID_JOB : v1::Error::ACTOR_EXCEPTION, status.message()));
  if (error.kind() != v1::Error::INVALID_JOB) {
    BlameActor(error, call.role(), rank(), MethodOf(call));
    if (error.kind() == v1::Error::DEVICE_ERROR && !error.evidence().fields().contains("device"))
      AddEvidence(error, "device", device());
  }
  return ToStatus(error, status.code());
}

absl::StatusOr<std::unique_ptr<Rendezvous>> ActorHost::JoinGroup(std::string_view name) {
  wire::Request request;
  request.set_join_group(name);
  RH_ASSIGN(const wire::Response response, link_.Ask(request));
  return std::make_unique<RelayedRendezvous>(link_, name, response.membership());
}

void ActorHost::Reset() {
  SwitchTrace(/*record=*/false);
  deferred_->Clear();
  // Destroy the actors in reverse order of creation, because an actor may point to earlier ones.
  for (; !roles_.empty(); roles_.pop_back()) {
    const auto hosted = actors_.extract(roles_.back());
    bequests_[hosted.key()] = hosted.mapped().actor->Bequeath();
  }
  link_.FinishReset();
}

std::any ActorHost::inheritance() const {
  const auto bequest = bequests_.find(being_created_);
  return bequest == bequests_.end() ? std::any() : bequest->second;
}

Actor* ActorHost::FindColocated(std::string_view role) {
  const auto hosted = actors_.find(role);
  return hosted == actors_.end() ? nullptr : hosted->second.actor.get();
}

}  // namespace rankherd
