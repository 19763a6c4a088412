// This file provides logging for long-running processes, through glog to stderr. Each entry starts
// with its time, its severity and its source line:
//
//   RH_LOG(kWarning, "GPU ", index, " is in use");
//   2026-01-02T03:04:05.678Z WARNING agent.cc:58] GPU 1 is in use
//
// Only log.cc includes glog's header, because a LibTorch from pip defines a LOG macro of its own.
#pragma once

#include <cstdint>
#include <source_location>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

// RH_LOG joins its arguments as absl::StrCat does, and evaluates them only if `level` is logged.
#define RH_LOG(level, ...)                                                     \
  (::rankherd::IsLogged(::rankherd::LogLevel::level)                           \
       ? ::rankherd::WriteLog(::rankherd::LogLevel::level, __FILE__, __LINE__, \
                              ::absl::StrCat(__VA_ARGS__))                     \
       : void())

namespace rankherd {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };

// An entry that code without I/O, such as the controller's core, leaves for its caller to write.
struct LogEntry {
  LogLevel level;
  std::string text;
  std::source_location where = std::source_location::current();
};

inline constexpr const char* kLogLevelVariable = "RANKHERD_LOG_LEVEL";

// Returns the level with this name. The error's message follows the variable's name in a sentence.
absl::StatusOr<LogLevel> ParseLogLevel(std::string_view name);

// Starts glog at the level that RANKHERD_LOG_LEVEL names, and redirects the warnings of gRPC and
// protobuf to it. If the variable's value is not a level, the process prints an error and exits
// with status 2.
void InitLog();

bool IsLogged(LogLevel level);
void WriteLog(LogLevel level, const char* file, int line, std::string_view message);

}  // namespace rankherd
