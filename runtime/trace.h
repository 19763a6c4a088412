// This file records what a process's threads spend their time on, while tracing is turned on.
#pragma once

#include <optional>
#include <string_view>

#include "rankherd/wire/actor.pb.h"

namespace rankherd {

// A trace holds at most this many spans, and any later spans are dropped.
inline constexpr int kMaxTraceSpans = 200000;

// Turns tracing on or off, and returns the spans that were recorded since the last call.
wire::Trace SwitchTrace(bool record);

// A TraceSpan records the time from its construction to its destruction. While tracing is off, it
// costs one atomic load.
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
