#include "absl/strings/str_split.h"
#include "cli/render_error.h"
#include "common/actor_names.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

std::vector<v1::ActorRef> Policies(const std::vector<int>& ranks, int ranks_per_node = 8) {
  std::vector<v1::ActorRef> actors(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    actors[i].set_role("policy");
    actors[i].set_rank(ranks[i]);
    actors[i].set_node(absl::StrCat("n", 1 + ranks[i] / ranks_per_node));
  }
  return actors;
}

TEST(ActorNames, RanksAreMergedIntoRanges) {
  EXPECT_EQ(ListActorsAndNodes(Policies({15, 8, 9, 10, 11, 12, 13, 14})), "policy/8-15 on n2");
  EXPECT_EQ(ListActorsAndNodes(Policies({0, 2, 3, 3, 9})), "policy/0,2-3,9 on n1 and n2");
  EXPECT_EQ(ListActorsAndNodes(Policies({0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 21}, 1)),
            "policy/0,2,4,6,8,10,12,14,16,18 and 2 more on 12 nodes");
}

TEST(ErrorText, FitsInTwentyFiveLinesWhileExplainLeavesNothingOut) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const auto text = [&](std::string_view name) {
      std::string lines;
      for (int line = dice.Roll(0, 40); line > 0; --line)
        absl::StrAppend(&lines, name, " \x1b[2J", std::string(dice.Roll(0, 300), 'x'), "\n");
      return absl::StrCat(lines, "end of ", name);
    };
    v1::Error error = MakeError(v1::Error::WORKER_HUNG, text("summary"), text("hint"));
    for (int i = dice.Roll(0, 30); i > 0; --i)
      *error.add_culprits() = *error.add_affected() = Policies({3 * i})[0];
    std::vector<std::string> given;
    for (const char* name : {"unreachable", "adapters", "waiting", "last_contact", "process_state",
                             "last_collective", "traceback", "stack", "log_tail", "unheard_of"}) {
      if (dice.Roll(0, 3) > 0) AddEvidence(error, given.emplace_back(name), text(name));
    }
    const std::string brief = RenderError(error, text("folder"));
    EXPECT_LE(std::ranges::count(brief, '\n'), 25) << brief;
    const std::string full = ExplainError(error);
    for (const std::string& name : given) EXPECT_THAT(full, HasSubstr("end of " + name));
    EXPECT_EQ((brief + full).find('\x1b'), std::string::npos);
  }
}

}  // namespace
}  // namespace rankherd
