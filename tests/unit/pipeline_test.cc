#include "sharding/pipeline.h"

#include <deque>

#include "tests/support/samples.h"

namespace rankherd {
namespace {

using StepKind = PipelineStep::Kind;

// Runs all stages with sends that wait for their receive, a step at a time.
class BlockingPipeline {
 public:
  BlockingPipeline(decltype(OneFOneBSchedule)* schedule, int stages, int micro_batches)
      : forward_(stages), backward_(stages), most_in_flight_(stages) {
    for (int stage = 0; stage < stages; ++stage) {
      const std::vector<PipelineStep> steps = schedule(stage, stages, micro_batches);
      left_.emplace_back(steps.begin(), steps.end());
    }
  }

  // False if it deadlocks.
  bool Run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t stage = 0; stage < left_.size(); ++stage) moved = Advance(stage) || moved;
    }
    return std::ranges::all_of(left_, [](const auto& steps) { return steps.empty(); });
  }

  const std::vector<int>& forward() const { return forward_; }
  const std::vector<int>& backward() const { return backward_; }
  const std::vector<int>& most_in_flight() const { return most_in_flight_; }

 private:
  bool Advance(size_t stage) {
    if (left_[stage].empty()) return false;
    const auto [kind, micro_batch] = left_[stage].front();
    if (kind == StepKind::kForward) {
      EXPECT_EQ(forward_[stage]++, micro_batch);
      EXPECT_TRUE(stage == 0 || forward_[stage - 1] > micro_batch);
      most_in_flight_[stage] = std::max(most_in_flight_[stage], forward_[stage] - backward_[stage]);
    } else if (kind == StepKind::kBackward) {
      EXPECT_EQ(backward_[stage]++, micro_batch);
      EXPECT_GT(stage + 1 < left_.size() ? backward_[stage + 1] : forward_[stage], micro_batch);
    } else if (!(kind == StepKind::kSendHidden &&
                 Take(stage + 1, StepKind::kReceiveHidden, micro_batch)) &&
               !(kind == StepKind::kSendGradient &&
                 Take(stage - 1, StepKind::kReceiveGradient, micro_batch))) {
      return false;
    }
    left_[stage].pop_front();
    return true;
  }

  bool Take(size_t stage, StepKind kind, int micro_batch) {
    std::deque<PipelineStep>& steps = left_.at(stage);
    if (steps.empty() || steps.front().kind != kind || steps.front().micro_batch != micro_batch)
      return false;
    steps.pop_front();
    return true;
  }

  std::vector<std::deque<PipelineStep>> left_;
  std::vector<int> forward_;
  std::vector<int> backward_;
  std::vector<int> most_in_flight_;
};

TEST(Pipeline, NoScheduleDeadlocksOnBlockingSendsOrKeepsMoreThanItsDepthInFlight) {
  for (int stages = 1; stages <= 8; ++stages) {
    for (int count = 1; count <= 12; ++count) {
      SCOPED_TRACE(absl::StrCat(stages, " stages, ", count, " micro-batches"));
      BlockingPipeline scoring(ForwardSchedule, stages, count);
      ASSERT_TRUE(scoring.Run());
      EXPECT_THAT(scoring.forward(), testing::Each(count));
      BlockingPipeline training(OneFOneBSchedule, stages, count);
      ASSERT_TRUE(training.Run());
      EXPECT_THAT(training.backward(), testing::Each(count));
      for (int stage = 0; stage < stages; ++stage)
        EXPECT_EQ(training.most_in_flight()[stage], std::min(count, stages - stage));
    }
  }
}

TEST(Pipeline, LayersThatAreLeftOverSpareTheLastStageAndThenTheFirst) {
  EXPECT_THAT(LayersOfStages(10, 4), ElementsAre(2, 3, 3, 2));
  EXPECT_THAT(LayersOfStages(11, 4), ElementsAre(3, 3, 3, 2));
}

TEST(Pipeline, ABatchThatFitsOneMicroBatchIsCutToFillItWithoutFillers) {
  Dice dice(0);
  Samples samples;
  samples.AddGroup(dice, 3, std::vector(8, 10));
  EXPECT_EQ(PlanBatches(samples.sequences(), 1, 4096, 4)[0].micro_batches.size(), 4);
  EXPECT_EQ(PlanBatches(samples.sequences(), 1, 4096, 16)[0].micro_batches.size(), 8);
}

}  // namespace
}  // namespace rankherd
