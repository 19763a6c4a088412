// Records what a process's threads spend their time on, while a trace has been asked for.
#pragma once

#include <optional>
#include <string_view>

#include "rankherd/wire/actor.pb.h"

namespace rankherd {

// Later ones are left out.
inline constexpr int kMaxTraceSpans = 200000;

// Returns what was recorded since the last switch.
wire::Trace SwitchTrace(bool record);

// A span from its construction to its end. While nothing is recorded it costs one atomic load.
class TraceSpan {
 public:
  explicit TraceSpan(std::string_view what, std::string_view detail = "");
  ~TraceSpan();

  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  std::optional<wire::Trace::Span> span_;
};

}  // namespace rankherd
