#include "cli/render_error.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <span>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/actor_names.h"
#include "common/text.h"
#include "google/protobuf/util/time_util.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

using Lines = std::vector<std::string>;
using google::protobuf::Value;

Lines Indented(Lines lines) {
  for (std::string& line : lines) line.insert(0, "  ");
  return lines;
}

void AppendLines(Lines& lines, const Lines& more) {
  lines.insert(lines.end(), more.begin(), more.end());
}

// Returns "name: text" for a body of one line, the name above the indented body for a longer one,
// and no lines for an empty one.
Lines Titled(std::string_view name, const Lines& body) {
  if (body.empty()) return {};
  if (body.size() == 1) return {absl::StrCat(name, ": ", body.front())};
  Lines lines = {absl::StrCat(name, ":")};
  AppendLines(lines, Indented(body));
  return lines;
}

// Formats the fields of `object`, sorted by name. Fields with equal values are merged into one
// entry.
Lines LinesOf(const google::protobuf::Struct& object);

Lines LinesOf(const Value& value) {
  if (value.has_string_value())
    return absl::StrSplit(value.string_value(), '\n', absl::SkipWhitespace());
  if (value.has_number_value()) return {absl::StrFormat("%.17g", value.number_value())};
  if (value.has_struct_value()) return LinesOf(value.struct_value());
  if (!value.has_list_value()) return {ToJson(value)};
  Lines lines;
  for (const Value& item : value.list_value().values()) AppendLines(lines, LinesOf(item));
  return lines;
}

Lines LinesOf(const google::protobuf::Struct& object) {
  std::map<Lines, Lines> names_by_body;
  for (const auto& [name, value] : object.fields()) names_by_body[LinesOf(value)].push_back(name);
  std::map<std::string, const Lines*> bodies;
  for (auto& [body, names] : names_by_body) {
    std::ranges::sort(names, {},
                      [](const std::string& name) { return std::pair(name.size(), name); });
    bodies[absl::StrJoin(names, ", ")] = &body;
  }
  Lines lines;
  for (const auto& [names, body] : bodies) AppendLines(lines, Titled(names, *body));
  return lines;
}

Lines Evidence(const v1::Error& error, const std::string& name) {
  const auto found = error.evidence().fields().find(name);
  return found == error.evidence().fields().end() ? Lines() : LinesOf(found->second);
}

// Returns the frames of `stack` that are worth showing: the innermost few, and those of the rest
// that are not internals of LibTorch, of other libraries or of the actor runtime.
Lines RelevantFrames(const Lines& stack) {
  constexpr size_t kInnermost = 3;
  static constexpr std::array kPlumbing = {
      "at::", "c10::", "torch::", "std::", "absl::", "lib", "_", "?", "(anonymous namespace)::"};
  Lines kept;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (RE2::PartialMatch(stack[i], "^rankherd::(MethodBinder|ActorRegistry|ActorHost|Catch)"))
      break;
    if (i < kInnermost ||
        std::ranges::none_of(
            kPlumbing, [&](const char* prefix) { return stack[i].starts_with(prefix); })) {
      kept.push_back(stack[i]);
    }
  }
  return kept;
}

Lines First(Lines lines, size_t count) {
  lines.resize(std::min(lines.size(), count));
  return lines;
}

Lines Last(const Lines& lines, size_t count) {
  return {lines.end() - static_cast<ptrdiff_t>(std::min(lines.size(), count)), lines.end()};
}

std::string Headline(const v1::Error& error) {
  return absl::StrCat(
      v1::Error::Kind_Name(error.kind()),
      error.step() > 0 ? absl::StrCat(" in step ", error.step(), " (", error.phase(), ")") : "",
      ": ", error.summary());
}

Lines CulpritsAndAffected(const v1::Error& error) {
  if (error.culprits().empty()) return {};
  Lines lines = {"at fault: " +
                 ListActorsAndNodes({error.culprits().begin(), error.culprits().end()})};
  if (!error.affected().empty())
    lines.push_back("affected: " + ListActors({error.affected().begin(), error.affected().end()}));
  return lines;
}

std::string Joined(const std::string& headline, const Lines& body) {
  // Only the headline starts at the left margin, so that text from a job cannot pose as a headline.
  const auto indented = [](std::string_view line) {
    return absl::StrReplaceAll(line, {{"\n", "\n    "}});
  };
  std::string text = indented(headline) + "\n";
  for (const std::string& line : body) absl::StrAppend(&text, "  ", indented(line), "\n");
  return Printable(text);
}

}  // namespace

std::string RenderError(const v1::Error& error, std::string_view explain_with) {
  constexpr size_t kBodyLines = 21;
  constexpr size_t kLineBytes = 200;
  const auto one_line = [](const std::string& text) {
    return absl::StrReplaceAll(text.substr(0, 2000), {{"\n", " "}});
  };
  Lines body = CulpritsAndAffected(error);
  AppendLines(body, Titled("unreachable", First(Evidence(error, "unreachable"), 3)));
  AppendLines(body, Titled("adapters", First(Evidence(error, "adapters"), 3)));
  if (!error.culprits().empty())
    AppendLines(body, Titled("waiting", First(Evidence(error, "waiting"), 3)));
  for (const char* name : {"last_contact", "process_state", "last_collective", "also_silent"}) {
    AppendLines(body,
                Titled(absl::StrReplaceAll(name, {{"_", " "}}), First(Evidence(error, name), 1)));
  }
  const size_t room = std::min<size_t>(kBodyLines - 1 - body.size(), 14);
  if (const Lines traceback = Evidence(error, "traceback"); !traceback.empty()) {
    AppendLines(body, Titled("traceback", Last(traceback, room)));
  } else {
    const Lines stack =
        Titled("stack", First(RelevantFrames(Evidence(error, "stack")), std::min<size_t>(room, 8)));
    AppendLines(body, stack);
    // The log of a crashed process ends with the stack that is already shown, so that part is cut.
    Lines log = Evidence(error, "log_tail");
    log.erase(std::ranges::find(log, "fatal signal in:"), log.end());
    AppendLines(body, Titled("log tail", Last(log, room - std::min(room, stack.size()))));
  }
  for (std::string& line : body) line.resize(std::min(line.size(), kLineBytes));
  if (!error.hint().empty()) body.push_back("hint: " + one_line(error.hint()));
  if (!explain_with.empty())
    body.push_back(one_line(absl::StrCat("more: rankherd explain ", explain_with)));
  return Joined(one_line(Headline(error)), body);
}

std::string ExplainError(const v1::Error& error) {
  Lines body = {"time: " + google::protobuf::util::TimeUtil::ToString(error.time())};
  Lines culprits;
  for (const v1::ActorRef& culprit : error.culprits()) {
    culprits.push_back(
        absl::StrCat(LabelOf(culprit), " on ", culprit.node(), " (pid ", culprit.pid(), ")"));
  }
  AppendLines(body, Titled("at fault", culprits));
  if (!error.affected().empty())
    body.push_back("affected: " +
                   ListActorsAndNodes({error.affected().begin(), error.affected().end()}));
  if (!error.hint().empty()) body.push_back("hint: " + error.hint());

  // The shortest sections come first, because the lists of recent collectives can run to pages.
  std::map<std::pair<size_t, std::string>, Lines> sections;
  for (const auto& [name, value] : error.evidence().fields()) {
    Lines section = Titled(absl::StrReplaceAll(name, {{"_", " "}}), LinesOf(value));
    const size_t size = section.size();
    sections[{size, name}] = std::move(section);
  }
  for (const Lines& section : std::views::values(sections)) AppendLines(body, section);
  return Joined(Headline(error), body);
}

std::string RenderStacks(const wire::Stacks& stacks) {
  std::vector<std::pair<Lines, std::vector<v1::ActorRef>>> places;
  std::map<Lines, size_t> place_of;
  for (const wire::Stacks::Process& process : stacks.processes()) {
    Lines body = {process.doing()};
    AppendLines(body, Titled("stack", absl::StrSplit(process.stack(), '\n', absl::SkipEmpty())));
    AppendLines(
        body, Titled("collectives", {process.collectives().begin(), process.collectives().end()}));
    const auto [place, is_new] = place_of.try_emplace(body, places.size());
    if (is_new) places.emplace_back().first = std::move(body);
    places[place->second].second.push_back(process.actor());
  }
  std::string text;
  for (const auto& [body, actors] : places) {
    text += Joined(absl::StrCat(
                       ListActorsAndNodes(actors),
                       actors.size() > 1 ? ": each" : absl::StrCat(" (pid ", actors[0].pid(), ")"),
                       " ", body.front()),
                   {body.begin() + 1, body.end()}) +
            "\n";
  }
  return stacks.waiting().empty()
             ? text
             : text + Joined("waiting:", {stacks.waiting().begin(), stacks.waiting().end()});
}

}  // namespace rankherd
