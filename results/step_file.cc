#include "results/step_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cmath>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace rankherd {
namespace {

constexpr int64_t kFirstBlockBytes = 16 << 10;
constexpr int64_t kFullBlockBytes = 256 << 10;
constexpr int64_t kMaxLineBytes = 64 << 20;
constexpr int kMaxLineDepth = 32;
constexpr auto kTokenLists = std::to_array<std::string_view>(
    {"prompt_ids", "response_ids", "response_mask", "rollout_logprobs", "ref_logprobs", "values",
     "returns", "token_advantages", "token_versions", "further_sequences"});

std::optional<int> StepOfLine(std::string_view line) {
  absl::ConsumePrefix(&line, "\xEF\xBB\xBF");
  if (!absl::ConsumePrefix(&line, R"({"step":)") ||
      !absl::StripTrailingAsciiWhitespace(line).ends_with('}'))
    return std::nullopt;
  const double step = NumberAt(line).value_or(-1);
  return step >= 0 && step < INT_MAX ? std::optional(static_cast<int>(step)) : std::nullopt;
}

}  // namespace

std::optional<File> OpenInside(const fs::path& run, std::string_view name) {
  std::error_code missing;
  const fs::path folder = fs::canonical(run, missing);
  const fs::path path = fs::canonical(run / name, missing);
  if (missing || !path.string().starts_with((folder / "").string())) return std::nullopt;
  absl::StatusOr<File> file = File::Open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  struct stat info = {};
  if (!file.ok() || fstat(file->fd(), &info) != 0 || !S_ISREG(info.st_mode)) return std::nullopt;
  return *std::move(file);
}

std::string_view TextAfter(std::string_view line, std::string_view quoted_key) {
  const auto* found = static_cast<const char*>(
      memmem(line.data(), line.size(), quoted_key.data(), quoted_key.size()));
  if (found == nullptr) return {};
  return absl::StripLeadingAsciiWhitespace(line.substr(found - line.data() + quoted_key.size()));
}

std::optional<double> NumberAt(std::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(text);
  double number = NAN;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return std::isfinite(number) ? std::optional(number) : std::nullopt;
}

ResultJson ParseLine(std::string_view line) {
  const auto keeps = [](int depth, ResultJson::parse_event_t event, const ResultJson& parsed) {
    return depth <= kMaxLineDepth &&
           (depth != 1 || event != ResultJson::parse_event_t::key ||
            std::ranges::count(kTokenLists, parsed.get_ref<const std::string&>()) == 0);
  };
  ResultJson parsed = ResultJson::parse(line, keeps, /*allow_exceptions=*/false);
  return parsed.is_object() ? std::move(parsed) : ResultJson();
}

StepFile::StepFile(const fs::path& run, std::string_view name)
    : file_(OpenInside(run, name)), size_(file_ ? file_->Size().value_or(0) : 0) {}

void StepFile::ForEach(int64_t offset, absl::FunctionRef<bool(const Line&)> visit) const {
  if (!file_) return;
  // The byte before `offset` tells whether a line begins there.
  bool is_within_line = offset > 0;
  int64_t start = std::max<int64_t>(0, offset - 1);
  std::string buffer;
  for (int64_t block = kFirstBlockBytes; start < size_;) {
    buffer.resize(std::min(block, size_ - start));
    const int64_t read = file_->ReadAt(start, buffer.data(), std::ssize(buffer)).value_or(0);
    const std::string_view text(buffer.data(), read);
    size_t used = 0;
    for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n', used)) {
      const std::string_view line = text.substr(used, end - used);
      const auto step = std::exchange(is_within_line, false) ? std::nullopt : StepOfLine(line);
      if (step && !visit({*step, start + static_cast<int64_t>(used), line})) return;
      used = end + 1;
    }
    if (read < block) return;
    if (used == 0 && (is_within_line || block >= kMaxLineBytes)) {
      is_within_line = true;
      used = read;
    }
    if (used == 0 || block < kFullBlockBytes) block *= 2;
    start += static_cast<int64_t>(used);
  }
}

int64_t StepFile::Find(int step) const {
  int64_t low = 0;
  for (int64_t high = size_; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    bool is_earlier = false;
    ForEach(middle, [&](const Line& line) {
      is_earlier = line.step < step;
      if (is_earlier) low = line.offset + 1;
      return false;
    });
    if (!is_earlier) high = middle;
  }
  return low;
}

std::string StepFile::LineFrom(int64_t offset) const {
  std::string text;
  ForEach(offset, [&](const Line& line) {
    text = line.text;
    return false;
  });
  return text;
}

std::string StepFile::LastLine() const {
  std::string text;
  for (int64_t reach = kFirstBlockBytes; text.empty(); reach *= 8) {
    ForEach(std::max<int64_t>(0, size_ - reach), [&](const Line& line) {
      text = line.text;
      return true;
    });
    if (reach >= size_) break;
  }
  return text;
}

std::optional<int> StepFile::LastStep() const { return StepOfLine(LastLine()); }

}  // namespace rankherd
