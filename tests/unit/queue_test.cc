#include "scheduler/queue.h"

#include <algorithm>
#include <list>

#include "tests/support/testing.h"

namespace rankherd {
namespace {

// Node "a" has 8 slots, and "b" has 2.
class Line {
 public:
  void Add(const std::string& id, int slots, int priority = 0, const std::string& node = "a") {
    waiting_.push_back({id, {priority, ++clock_}, {"", {{slots, 1}}, {{"name", node}}}});
    Advance();
  }

  void End(const std::string& id) {
    running_.erase(id);
    Advance();
  }

  std::vector<std::string> Running() const {
    std::vector<std::string> ids;
    ids.reserve(running_.size());
    for (const auto& [id, job] : running_) ids.push_back(id);
    return ids;
  }

  std::string ReasonOf(const std::string& id) const {
    return std::get<NoPlacement>(std::ranges::find(waiting_, id, &WaitingJob::id)->outcome).reason;
  }

 private:
  void Advance() {
    std::vector<NodeCapacity> nodes = {{"a", false, 8, {0, 1, 2, 3, 4, 5, 6, 7}, {{"name", "a"}}},
                                       {"b", false, 2, {0, 1}, {{"name", "b"}}}};
    std::vector<RunningJob> running;
    for (const auto& [id, job] : running_) {
      running.push_back(job);
      for (const Seat& seat : job.placement->gangs[0])
        EXPECT_EQ(std::erase(nodes[seat.node == "b" ? 1 : 0].free_slots, seat.slot), 1);
    }
    ChooseJobsToStart(waiting_, running, nodes);
    for (const WaitingJob& job : waiting_) {
      if (const auto* placement = std::get_if<Placement>(&job.outcome))
        running_[job.id] = {job.place, ++clock_, &placements_.emplace_back(*placement)};
    }
    std::erase_if(waiting_, [&](const WaitingJob& job) { return running_.contains(job.id); });
  }

  int64_t clock_ = 0;
  std::vector<WaitingJob> waiting_;
  std::map<std::string, RunningJob> running_;
  std::list<Placement> placements_;
};

TEST(Queue, TheHigherPriorityStartsFirstAndStopsNobody) {
  Line line;
  line.Add("first", 8);
  line.Add("plain", 8);
  line.Add("urgent", 8, 1);
  EXPECT_THAT(line.Running(), ElementsAre("first"));
  line.End("first");
  EXPECT_THAT(line.Running(), ElementsAre("urgent"));
}

TEST(Queue, ALowerPriorityTakesOnlyTheSlotsThatTheWaitingJobWillNotNeed) {
  Line line;
  line.Add("first", 4);
  line.Add("urgent", 6, 1);
  line.Add("three", 3);
  line.Add("two", 2);
  line.Add("one", 1);
  line.Add("elsewhere", 2, 0, "b");
  EXPECT_THAT(line.Running(), ElementsAre("elsewhere", "first", "two"));
  EXPECT_EQ(line.ReasonOf("one"), "job urgent, which has a higher priority");
  line.End("first");
  EXPECT_THAT(line.Running(), ElementsAre("elsewhere", "two", "urgent"));
}

TEST(Queue, NoStreamOfSmallJobsStarvesALargeOne) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Line line;
    for (int i = 0; i < 8; ++i) line.Add(absl::StrCat("early", i), 1);
    const int size = dice.Roll(2, 8);
    line.Add("large", size);
    // A new one is always there before an old one ends, oldest first.
    int rounds = 0;
    for (; std::ranges::count(line.Running(), "large") == 0; ++rounds) {
      ASSERT_LT(rounds, 8 + size) << "more have passed it than it has slots";
      line.Add(absl::StrCat("small", 100 + rounds), dice.Roll(1, 2), -dice.Roll(0, 1));
      line.End(line.Running().front());
    }
  }
}

}  // namespace
}  // namespace rankherd
