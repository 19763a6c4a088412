#include "runtime/exception.h"

#include <sys/resource.h>

#include <atomic>
#include <cmath>
#include <new>
#include <optional>
#include <string_view>

#include "absl/strings/match.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"
#include "runtime/stack.h"

namespace rankherd {
namespace {

constexpr const char* kDeviceIsFull = "CUDA (driver )?(error: )?out of memory|_STATUS_ALLOC_FAILED";
constexpr const char* kDeviceFailed =
    R"((?:\w+: )?(?:CUDA|CUDA driver|cuDNN) error: (.*?)(?: when calling `\s*(\w+).*)?)";

std::atomic<int64_t (*)()> device_peak_probe = nullptr;

// Extracts a size from an exception's message. `pattern` must capture a number and its unit. The
// text has to be parsed because this folder does not link LibTorch, and LibTorch's allocators give
// their sizes only in the message.
std::optional<double> BytesIn(std::string_view message, const char* pattern) {
  double number = 0;
  std::string unit;
  if (!RE2::PartialMatch(message, pattern, &number, &unit)) return std::nullopt;
  return std::round(number * std::pow(1024, std::string_view("bKMGT").find(unit.front())));
}

v1::Error OutOfMemory(std::string_view message, int64_t resident_bytes) {
  const bool on_gpu = RE2::PartialMatch(message, kDeviceIsFull);
  const auto asked = BytesIn(message, R"([Tt]ried to allocate ([\d.]+) (bytes|[KMGT]iB))");
  std::optional<double> held;
  std::optional<double> peak;
  if (on_gpu) {
    held = BytesIn(message, R"(([\d.]+) (bytes|[KMGT]iB) is allocated by PyTorch)");
    if (const auto probe = device_peak_probe.load()) peak = probe();
  } else {
    rusage usage = {};
    getrusage(RUSAGE_SELF, &usage);
    held = resident_bytes;
    peak = std::max<int64_t>(usage.ru_maxrss * 1024, resident_bytes);
  }
  v1::Error error =
      MakeError(v1::Error::OUT_OF_MEMORY,
                absl::StrCat("could not allocate ", asked ? Bytes(*asked) + " of " : "",
                             on_gpu ? "GPU" : "host", " memory",
                             held ? ", with " + Bytes(*held) + " held" : "",
                             peak ? " (peak " + Bytes(*peak) + ")" : ""));
  for (const auto& [name, bytes] : {std::pair("asked_bytes", asked), std::pair("held_bytes", held),
                                    std::pair("peak_bytes", peak)}) {
    if (bytes) AddEvidence(error, name, *bytes);
  }
  return error;
}

v1::Error CudaFailure(std::string_view first_line) {
  v1::Error error = MakeError(
      v1::Error::DEVICE_ERROR, first_line,
      "Check the node with nvidia-smi. CUDA reports late, so the stack may be past the faulty "
      "kernel; CUDA_LAUNCH_BLOCKING=1 under `env` finds it.");
  std::string code;
  std::string call;
  RE2::FullMatch(first_line, kDeviceFailed, &code, &call);
  AddEvidence(error, "code", code);
  if (!call.empty()) AddEvidence(error, "call", call);
  return error;
}

absl::Status Thrown(std::string_view what, bool is_bad_alloc = false) {
  const ThrowSite site = LastThrow();
  v1::Error error = ErrorOfException(what, is_bad_alloc, site.resident_bytes);
  const size_t own_stack = what.find("\nException raised from");
  AddEvidence(error, "message", what.substr(0, std::min<size_t>(own_stack, 16384)));
  AddEvidence(error, "stack", site.stack);
  return ToStatus(error);
}

absl::Status WithStack(const absl::Status& status) {
  v1::Error error =
      ErrorIn(status).value_or(MakeError(v1::Error::ACTOR_EXCEPTION, status.message()));
  const auto& evidence = error.evidence().fields();
  if (!evidence.contains("stack") && !evidence.contains("traceback"))
    AddEvidence(error, "stack", LastThrow().stack);
  // Leave an INVALID_ARGUMENT unchanged. Without a structured error, that code means that the
  // user's input is at fault.
  return absl::IsInvalidArgument(status) ? status : ToStatus(error, status.code());
}

}  // namespace

v1::Error ErrorOfException(std::string_view message, bool is_bad_alloc, int64_t resident_bytes) {
  // LibTorch puts the cause on the first line.
  const std::string_view cause = message.substr(0, std::min<size_t>(message.find('\n'), 2000));
  if (is_bad_alloc || absl::StrContains(cause, "DefaultCPUAllocator") ||
      RE2::PartialMatch(cause, kDeviceIsFull))
    return OutOfMemory(cause, resident_bytes);
  return RE2::FullMatch(cause, kDeviceFailed) ? CudaFailure(cause)
                                              : MakeError(v1::Error::ACTOR_EXCEPTION, cause);
}

void SetDevicePeakProbe(int64_t (*peak_bytes)()) { device_peak_probe = peak_bytes; }

absl::Status Catch(absl::FunctionRef<void()> body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const StatusError& error) {
    return WithStack(error.status());
  } catch (const std::bad_alloc& error) {
    return Thrown(error.what(), /*is_bad_alloc=*/true);
  } catch (const std::exception& error) {
    return Thrown(error.what());
  } catch (...) {
    return Thrown("an exception that is no std::exception");
  }
}

}  // namespace rankherd
