#include "common/log.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "common/os/process.h"
#include "common/text.h"

namespace rankherd {
namespace {

// These are indexed by LogLevel. glog has no severity for debugging, and uses verbose INFO entries.
constexpr std::array<std::string_view, 4> kLevelNames = {"debug", "info", "warning", "error"};
constexpr std::array kSeverities = {google::GLOG_INFO, google::GLOG_INFO, google::GLOG_WARNING,
                                    google::GLOG_ERROR};

// glog cuts an entry off at 30,000 bytes, its prefix included.
constexpr size_t kLongestEntry = 29000;

void WritePrefix(std::ostream& out, const google::LogMessage& entry, void* /*unused*/) {
  out << Timestamp(absl::FromChrono(entry.time().when())) << ' '
      << google::GetLogSeverityName(entry.severity()) << ' ' << entry.basename() << ':'
      << entry.line() << ']';
}

// gRPC and protobuf log through Abseil, which has another format. Abseil prints fatal entries
// itself.
class AbseilToGlog final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    const bool is_error = entry.log_severity() == absl::LogSeverity::kError;
    if (!is_error && entry.log_severity() != absl::LogSeverity::kWarning) return;
    WriteLog(is_error ? LogLevel::kError : LogLevel::kWarning,
             std::string(entry.source_basename()).c_str(), entry.source_line(),
             entry.text_message());
  }
};

LogLevel RequestedLevel() {
  const absl::StatusOr<LogLevel> level = ParseLogLevel(GetEnv(kLogLevelVariable).value_or("info"));
  if (level.ok()) return *level;
  std::fputs(
      absl::StrCat("rankherd: ", kLogLevelVariable, " ", level.status().message(), "\n").c_str(),
      stderr);
  std::_Exit(2);
}

}  // namespace

absl::StatusOr<LogLevel> ParseLogLevel(std::string_view name) {
  const auto* found = std::ranges::find(kLevelNames, absl::AsciiStrToLower(name));
  if (found != kLevelNames.end()) return static_cast<LogLevel>(found - kLevelNames.begin());
  return absl::InvalidArgumentError(
      absl::StrCat("is '", OneLine(name), "', but must be debug, info, warning or error"));
}

void InitLog() {
  const LogLevel level = RequestedLevel();
  FLAGS_minloglevel = kSeverities[static_cast<int>(level)];
  FLAGS_v = level == LogLevel::kDebug ? 1 : 0;
  FLAGS_logtostderr = true;
  // A user's driver may have started glog already.
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("rankherd");
  google::InstallPrefixFormatter(WritePrefix);

  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  // The sink is never freed, because gRPC's threads may log while the process exits.
  static auto* const sink = new AbseilToGlog;
  absl::AddLogSink(sink);
}

bool IsLogged(LogLevel level) {
  if (level == LogLevel::kDebug) return FLAGS_v > 0;
  return kSeverities[static_cast<int>(level)] >= FLAGS_minloglevel;
}

void WriteLog(LogLevel level, const char* file, int line, std::string_view message) {
  if (!IsLogged(level)) return;
  const bool fits = message.size() <= kLongestEntry;
  google::LogMessage(file, line, kSeverities[static_cast<int>(level)]).stream()
      << (fits ? message : "a long message follows");
  // glog would truncate a long message. That would lose text, and could leave half of a secret,
  // which the redactor might not recognise.
  if (!fits) std::fwrite(absl::StrCat(message, "\n").data(), 1, message.size() + 1, stderr);
}

}  // namespace rankherd
