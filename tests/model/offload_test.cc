// Offload where pinned memory is scarce.
#include <map>

#include "tests/model/fixtures.h"
#include "worker/trained/trained_actor.h"

namespace rankherd {
namespace {

class ScarcePages final : public PagePinner {
 public:
  absl::Status Pin(void* pages, size_t bytes) override {
    if (held + bytes > most || bytes > most_at_once) {
      ++refusals;
      return absl::ResourceExhaustedError("invalid argument");
    }
    held += sizes[pages] = bytes;
    peak = std::max(peak, held);
    largest = std::max(largest, bytes);
    return absl::OkStatus();
  }

  void Unpin(void* pages) override { held -= sizes.at(pages); }

  size_t most = SIZE_MAX;
  size_t most_at_once = SIZE_MAX;
  size_t held = 0;
  size_t peak = 0;
  size_t largest = 0;
  int refusals = 0;
  std::map<void*, size_t> sizes;
};

class Offload : public LoneWorker {
 protected:
  std::unique_ptr<TrainedActor> Start(std::shared_ptr<PagePinner> pinner,
                                      int64_t budget = 1 << 30) {
    wire::TrainedConfig config = TinyPolicy();
    config.mutable_host()->set_offload(true);
    config.mutable_host()->set_pinned_bytes(budget);
    config.set_will_save(true);
    return ValueOrThrow(TrainedActor::CreateWith(std::move(pinner), *this, config));
  }

  static wire::UpdateReply Step(TrainedActor& policy, int version) {
    ThrowIfError(policy.Backward(Samples::OfFixture().Request()).status());
    wire::UpdateRequest target;
    target.set_version(version);
    return ValueOrThrow(policy.Update(target));
  }

  wire::RestoreRequest Save(TrainedActor& policy) const {
    wire::SaveRequest request;
    request.set_folder(saved_.path().string());
    wire::RestoreRequest restore;
    restore.set_folder(request.folder());
    stored::RoleState& manifest = *restore.mutable_state();
    manifest.set_weight_version(1);
    manifest.set_optimizer_steps(ValueOrThrow(policy.Save(request)).optimizer_steps());
    wire::SaveProgress progress;
    while (!progress.has_file() && !progress.has_failure())
      progress = ValueOrThrow(policy.SaveProgress({}));
    *manifest.add_files() = progress.file();
    return restore;
  }

  static at::Tensor WeightsOf(TrainedActor& policy) {
    return at::cat(policy.SharedWeights()->Fetch()->blocks).to(at::kFloat);
  }

  const TemporaryFolder saved_;
};

TEST_P(Offload, ResumingNeedsNoMorePinnedMemoryThanAFreshRun) {
  const auto fresh = std::make_shared<ScarcePages>();
  auto policy = Start(fresh);
  Step(*policy, 1);
  const wire::RestoreRequest checkpoint = Save(*policy);
  Step(*policy, 2);
  const at::Tensor expected = WeightsOf(*policy);
  policy.reset();
  EXPECT_EQ(fresh->held, 0);

  const auto capped = std::make_shared<ScarcePages>();
  capped->most = fresh->peak;
  capped->most_at_once = fresh->largest;
  policy = Start(capped);
  ASSERT_OK(policy->Restore(checkpoint));
  EXPECT_EQ(Step(*policy, 2).unpinned(), "");
  Save(*policy);
  EXPECT_EQ(capped->refusals, 0);
  // A step moves each weight by about 0.01. CUDA's sums are not in a fixed order.
  EXPECT_LE((WeightsOf(*policy) - expected).abs().mean().item<double>(),
            device_name() == "cpu" ? 0 : 1e-4);
}

TEST_P(Offload, BuffersThatCannotBePinnedArePageable) {
  const double norm = Step(*Start(PagePinner::For(Alone().device)), 1).grad_norm();
  const auto scarce = std::make_shared<ScarcePages>();
  scarce->most = 100'000;
  const wire::UpdateReply refused = Step(*Start(scarce), 1);
  EXPECT_NEAR(refused.grad_norm() / norm, 1, 1e-3);
  EXPECT_EQ(refused.unpinned(), "invalid argument");
  EXPECT_EQ(scarce->refusals, 1);

  const auto ample = std::make_shared<ScarcePages>();
  EXPECT_THAT(Step(*Start(ample, 100'000), 1).unpinned(), HasSubstr("pinned_memory_gb"));
  EXPECT_EQ(ample->peak, scarce->peak);
}

TEST_P(Offload, TheMomentsLeaveThePinningBudgetToWhatAStepCopies) {
  const auto pages = std::make_shared<ScarcePages>();
  wire::TrainedConfig config = TinyPolicy();
  config.mutable_host()->set_offload(true);
  const auto policy = ValueOrThrow(TrainedActor::CreateWith(pages, *this, config));
  // The weights and the master weights are pinned, and on a GPU one block of gradients too.
  EXPECT_LT(pages->peak, 3 * WeightsOf(*policy).nbytes());
}

INSTANTIATE_TEST_SUITE_P(Each, Offload, EveryModelAndDevice(), ModelAndDeviceName);

}  // namespace
}  // namespace rankherd
