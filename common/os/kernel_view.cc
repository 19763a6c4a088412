#include "common/os/kernel_view.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <map>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace rankherd {

KernelState ParseProcessStat(std::string_view line) {
  constexpr int64_t kExitingFlag = 0x4;  // PF_EXITING
  // The second field is the program's name, which may itself hold spaces and parentheses.
  const std::vector<std::string_view> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), absl::ByAnyChar(" \n"), absl::SkipEmpty());
  const auto field = [&](size_t number) {  // Fields are numbered as in proc_pid_stat(5).
    int64_t value = 0;
    return number - 3 < fields.size() && absl::SimpleAtoi(fields[number - 3], &value) ? value : 0;
  };
  if (fields.empty()) return {};
  const bool exiting = (field(9) & kExitingFlag) != 0;
  return {.state = fields[0][0],
          .exiting = exiting,
          .exit_status = exiting ? static_cast<int>(field(52)) : 0,
          .resident_bytes = field(24) * sysconf(_SC_PAGESIZE),
          .threads = field(20)};
}

// This opens the stat file of the main thread. To produce the stat file of the whole process, the
// kernel would have to sum over all of its threads.
KernelView::KernelView(pid_t pid)
    : folder_(absl::StrCat("/proc/", pid, "/task/", pid)),
      stat_(open((folder_ / "stat").c_str(), O_RDONLY | O_CLOEXEC)) {}

KernelState KernelView::Read() const {
  std::array<char, 2048> line;
  const ssize_t size = pread(stat_.get(), line.data(), line.size(), 0);
  return size > 0 ? ParseProcessStat({line.data(), static_cast<size_t>(size)}) : KernelState();
}

std::string KernelView::Describe() const {
  const std::map<char, std::string_view> meanings = {
      {'R', " (running)"}, {'S', " (sleeping)"},           {'D', " (uninterruptible)"},
      {'T', " (stopped)"}, {'t', " (held by a debugger)"}, {'Z', " (dead)"}};
  const char state = Read().state;
  const std::string function = ReadFile(folder_ / "wchan", 4096).value_or("");
  return absl::StrCat(std::string(1, state), meanings.contains(state) ? meanings.at(state) : "",
                      function.size() > 1 ? " in " + function : "");
}

}  // namespace rankherd
