#include "tests/model/fixtures.h"
#include "worker/rollout/rollout_actor.h"
#include "worker/trained/trained_actor.h"

namespace rankherd {
namespace {

class OnePolicy : public LoneWorker {
 protected:
  Actor* FindColocated(std::string_view /*role*/) override { return policy_.get(); }

  void SetUp() override {
    TinyModel::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    policy_ = ValueOrThrow(TrainedActor::Create(*this, TinyPolicy()));
  }

  absl::StatusOr<wire::UpdateReply> UpdateTo(int version) {
    wire::UpdateRequest target;
    target.set_version(version);
    return policy_->Update(target);
  }

  at::Tensor Snapshot() const { return at::cat(policy_->SharedWeights()->Fetch()->blocks); }

  const Samples batch_ = Samples::OfFixture();
  std::unique_ptr<TrainedActor> policy_;
};

TEST_P(OnePolicy, AnUpdateIsAppliedOnceHoweverOftenItIsAskedFor) {
  const at::Tensor before = Snapshot();
  EXPECT_THAT(UpdateTo(1), FailsWith("without a gradient"));
  ASSERT_OK(policy_->Backward(batch_.Request()));
  EXPECT_THAT(UpdateTo(2), FailsWith("cannot follow version 0"));
  const double norm = ValueOrThrow(UpdateTo(1)).grad_norm();
  const at::Tensor after = Snapshot();
  EXPECT_FALSE(after.equal(before));
  EXPECT_EQ(ValueOrThrow(UpdateTo(1)).grad_norm(), norm);
  EXPECT_TRUE(Snapshot().equal(after));
}

TEST_P(OnePolicy, ANonFiniteGradientIsSkippedAndLeavesNoTrace) {
  const at::Tensor before = Snapshot();
  wire::BackwardRequest poisoned = batch_.Request();
  poisoned.mutable_micro_batches(0)->set_advantages(0, NAN);
  ASSERT_OK(policy_->Backward(poisoned));
  EXPECT_TRUE(ValueOrThrow(UpdateTo(1)).skipped());
  EXPECT_TRUE(Snapshot().equal(before));

  ASSERT_OK(policy_->Backward(batch_.Request()));
  EXPECT_FALSE(ValueOrThrow(UpdateTo(2)).skipped());
  EXPECT_TRUE(Snapshot().isfinite().all().item<bool>());
}

TEST_P(OnePolicy, TheRolloutRefusesAVersionThatItDoesNotHold) {
  wire::RolloutConfig config;
  config.set_colocated_role("policy");
  *config.mutable_mesh()->mutable_parallel() = Mesh().ToMessage();
  const auto rollout = ValueOrThrow(RolloutActor::Create(*this, config));
  ASSERT_OK(policy_->Backward(batch_.Request()));
  ASSERT_OK(UpdateTo(1));
  EXPECT_THAT(rollout->LoadWeights({}), FailsWith("version 0 is needed, and this rank holds 1"));
}

INSTANTIATE_TEST_SUITE_P(Each, OnePolicy, EveryModelAndDevice(), ModelAndDeviceName);

}  // namespace
}  // namespace rankherd
