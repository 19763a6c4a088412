#include "common/actor_names.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rankherd {

std::string ListActors(const std::vector<v1::ActorRef>& actors) {
  constexpr int kMaxRanges = 10;
  std::vector<std::string_view> roles;
  std::vector<std::pair<size_t, int>> ranks;  // Each pair is (index into `roles`, rank).
  for (const v1::ActorRef& actor : actors) {
    const size_t role = std::ranges::find(roles, actor.role()) - roles.begin();
    if (role == roles.size()) roles.emplace_back(actor.role());
    ranks.emplace_back(role, actor.rank());
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());

  std::string text;
  int ranges = 0;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (++ranges > kMaxRanges) return absl::StrCat(text, " and ", ranks.size() - first, " more");
    const auto [role, rank] = ranks[first];
    while (last + 1 < ranks.size() && ranks[last + 1] == std::pair(role, ranks[last].second + 1))
      ++last;
    if (first > 0 && ranks[first - 1].first == role) {
      absl::StrAppend(&text, ",", rank);
    } else {
      absl::StrAppend(&text, first > 0 ? ", " : "", roles[role], "/", rank);
    }
    if (last > first) absl::StrAppend(&text, "-", ranks[last].second);
  }
  return text;
}

std::string ListActorsAndNodes(const std::vector<v1::ActorRef>& actors) {
  std::set<std::string_view> nodes;
  for (const v1::ActorRef& actor : actors) nodes.insert(actor.node());
  return absl::StrCat(
      ListActors(actors), " on ",
      nodes.size() > 2 ? absl::StrCat(nodes.size(), " nodes") : absl::StrJoin(nodes, " and "));
}

}  // namespace rankherd
