// test-worker: hosts the actors of test_actors.h.
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "collectives/device.h"
#include "common/file.h"
#include "common/status.h"
#include "rankherd/collective.h"
#include "runtime/exception.h"
#include "tests/cluster/conformance.h"
#include "tests/cluster/mishaps.h"
#include "tests/cluster/models_actor.h"
#include "tests/cluster/test_actors.h"
#include "worker/memory/device.h"

namespace rankherd {
namespace {

class ProbeActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<ProbeActor>> Create(ActorContext& context,
                                                            const Text& config) {
    if (context.rank() == 1) {
      if (config.value() == "throw") throw std::runtime_error("no probe today");
      while (config.value() == "hang") pause();
    } else if (!config.value().empty()) {
      RH_ASSIGN(const auto group, context.JoinGroup("all"));
      Communicator::Connect(*group, at::kCPU);
    }
    return std::make_unique<ProbeActor>(context);
  }

  explicit ProbeActor(ActorContext& context) : context_(context), rank_(context.rank()) {}

  absl::StatusOr<Text> Record(const Text& entry) {
    static std::string journal;
    return TextOf(journal += entry.value());
  }

  absl::StatusOr<Text> Reverse(const Text& text) {
    // Iterators would take seconds for a large payload, since tests are not optimized.
    std::string bytes = text.value();
    for (char *low = bytes.data(), *high = low + bytes.size(); high - low > 1;) {
      const char byte = *low;
      *low++ = *--high;
      *high = byte;
    }
    return TextOf(bytes);
  }

  absl::StatusOr<List> Claim(const List& items) {
    List claims;
    for (int i = 0; i < items.values_size(); ++i) {
      claims.add_values()->set_string_value(absl::StrCat(items.values(i).string_value(), rank_));
    }
    return claims;
  }

  absl::StatusOr<Text> AwaitFile(const Text& path) {
    while (!Exists(path.value())) absl::SleepFor(absl::Milliseconds(1));
    return path;
  }

  absl::StatusOr<Text> Refuse(const Text& path) {
    if (rank_ == 1) return absl::NotFoundError("not here");
    return AwaitFile(path);
  }

  absl::StatusOr<Text> Misbehave(const Text& how) {
    if (how.value() == "refuse")
      return absl::NotFoundError(absl::StrCat("no file on device ", rank_));
    if (how.value() == "exit") {
      std::fputs("last words\n", stderr);
      _exit(7);
    }
    if (how.value() == "overflow") return TextOf(absl::StrCat(Recurse(rank_)));
    return TextOf(at::ones({2, 3}).mm(at::ones({2, 3})).toString());
  }

  absl::StatusOr<Text> Echo(const Text& text) { return text; }

  absl::StatusOr<Text> AwaitCancel(const Text& path) {
    RH_TRY(AppendWhole(path.value(), "begun"));
    while (!context_.cancelled()) absl::SleepFor(absl::Milliseconds(1));
    return path;
  }

  void Defer(const Text& how, const Responder<Text>& responder) {
    if (how.value() == "drop") return;
    if (how.value() == "late") responder.ExpectWithin(absl::Milliseconds(50), "asking the judge");
    held_.push_back(responder);
    for (; how.value() == "free" && !held_.empty(); held_.pop_back())
      held_.back().Send(TextOf(absl::StrCat(held_.size())));
  }

  absl::StatusOr<Text> Collect(const Text& name) {
    CollectiveGroup group(context_, name.value());
    std::vector<std::string> results;
    const auto note = [&](const auto& values) { results.push_back(absl::StrJoin(values, ",")); };
    std::vector<double> most = {1.5 * rank_, 5.0 - rank_};
    group.AllReduce(most, Reduction::kMax);
    note(most);
    std::array<int32_t, 3> three = {};
    group.AllGather(three, 10 + rank_);
    note(three);
    int32_t one = 0;
    group.ReduceScatter(one, three);
    note(std::array{one});
    group.AllToAll(three, {1, 1, 1}, std::array{rank_, 10 + rank_, 20 + rank_}, {1, 1, 1});
    note(three);
    group.Shift(one, rank_, -1);
    note(std::array{one});
    std::string word = rank_ == 2 ? "word" : "    ";
    group.Broadcast(word, 2);
    if (rank_ == 0) group.Send(std::string_view("sent"), 1);
    if (rank_ == 1) group.Receive(word, 0);
    note(std::array{word});
    const at::Tensor tensor =
        at::full({2}, rank_, at::TensorOptions(context_.device()).dtype(at::kBFloat16));
    group.AllReduce(tensor);
    note(std::array{tensor.sum().item<float>()});
    group.Barrier();
    return TextOf(absl::StrJoin(results, " "));
  }

  absl::StatusOr<Text> Gather(const Text& text) {
    RH_ASSIGN(const auto group, context_.JoinGroup("all"));
    RH_ASSIGN(const auto all, group->AllGather(absl::StrCat(text.value(), rank_)));
    return TextOf(absl::StrJoin(all, ""));
  }

  static int Recurse(int depth) { return depth < 0 ? 0 : Recurse(depth + 1) + 1; }

 private:
  ActorContext& context_;
  const int rank_;
  std::vector<Responder<Text>> held_;
};

class ConformanceActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<ConformanceActor>> Create(ActorContext& context,
                                                                  const Text& backend) {
    return std::make_unique<ConformanceActor>(context, backend.value());
  }

  ConformanceActor(ActorContext& context, std::string backend)
      : context_(context), backend_(std::move(backend)) {}

  absl::StatusOr<Text> Run(const Text& name) {
    RH_ASSIGN(const auto group, context_.JoinGroup("conformance"));
    const at::Device device = UseDevice(backend_ == "Nccl" ? context_.device() : "cpu");
    // Returned and not thrown, so that the job goes on to its other tests.
    RH_TRY(Catch([&] {
      const auto communicator = Communicator::Connect(*group, device);
      RunConformanceCase(name.value(), *communicator, *group, device);
    }));
    return Text();
  }

 private:
  ActorContext& context_;
  const std::string backend_;
};

class MishapsActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<MishapsActor>> Create(ActorContext& context,
                                                              const Text& backend) {
    auto actor = std::make_unique<MishapsActor>();
    actor->device_ = UseDevice(backend.value() == "Nccl" ? context.device() : "cpu");
    for (const char* name : {"first", "second"}) {
      RH_ASSIGN(actor->rendezvous_, context.JoinGroup(name));
      actor->groups_.push_back(Communicator::Connect(*actor->rendezvous_, actor->device_));
    }
    return actor;
  }

  absl::StatusOr<Text> Run(const Text& name) {
    RunMishap(name.value(), *groups_[0], *groups_[1], *rendezvous_, device_);
    return Text();
  }

 private:
  at::Device device_ = at::kCPU;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::vector<std::unique_ptr<Communicator>> groups_;
};

}  // namespace
}  // namespace rankherd

int main() {
  rankherd::UnregisterOpenMp();
  using rankherd::Conformance, rankherd::ConformanceActor, rankherd::Probe, rankherd::ProbeActor;
  rankherd::ActorRegistry registry;
  registry.Add<Probe>(&ProbeActor::Create)
      .On(Probe::kRecord, &ProbeActor::Record)
      .On(Probe::kReverse, &ProbeActor::Reverse)
      .On(Probe::kClaim, &ProbeActor::Claim)
      .On(Probe::kAwaitFile, &ProbeActor::AwaitFile)
      .On(Probe::kRefuse, &ProbeActor::Refuse)
      .On(Probe::kMisbehave, &ProbeActor::Misbehave)
      .On(Probe::kAwaitCancel, &ProbeActor::AwaitCancel)
      .On(Probe::kCollect, &ProbeActor::Collect)
      .On(Probe::kGather, &ProbeActor::Gather)
      .OnDeferred(Probe::kDefer, &ProbeActor::Defer, absl::Hours(1))
      .On(Probe::kEcho, &ProbeActor::Echo);
  registry.Add<rankherd::Mishaps>(&rankherd::MishapsActor::Create)
      .On(rankherd::Mishaps::kRun, &rankherd::MishapsActor::Run);
  registry.Add<Conformance>(&ConformanceActor::Create)
      .On(Conformance::kRun, &ConformanceActor::Run);
  using rankherd::Models, rankherd::ModelsActor;
  registry.Add<Models>(&ModelsActor::Create)
      .On(Models::kStartPolicy, &ModelsActor::StartPolicy)
      .On(Models::kStartReference, &ModelsActor::StartReference)
      .On(Models::kStartRollout, &ModelsActor::StartRollout)
      .On(Models::kStop, &ModelsActor::Stop)
      .On(Models::kBackward, &ModelsActor::Backward)
      .On(Models::kScale, &ModelsActor::Scale)
      .On(Models::kUpdate, &ModelsActor::Update)
      .On(Models::kExport, &ModelsActor::Export)
      .On(Models::kLogProbs, &ModelsActor::LogProbs)
      .On(Models::kSync, &ModelsActor::Sync)
      .On(Models::kStep, &ModelsActor::Step)
      .On(Models::kRelease, &ModelsActor::Release);
  return rankherd::RunWorker(registry);
}
