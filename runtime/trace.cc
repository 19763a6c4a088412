#include "runtime/trace.h"

#include <unistd.h>

#include <atomic>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace rankherd {
namespace {

struct Recorder {
  static Recorder& Get() {
    static absl::NoDestructor<Recorder> recorder;
    return *recorder;
  }

  std::atomic<bool> on = false;
  absl::Mutex mutex;
  wire::Trace trace ABSL_GUARDED_BY(mutex);
};

}  // namespace

wire::Trace SwitchTrace(bool record) {
  Recorder& recorder = Recorder::Get();
  const absl::MutexLock lock(recorder.mutex);
  recorder.on = record;
  return std::exchange(recorder.trace, {});
}

TraceSpan::TraceSpan(std::string_view what, std::string_view detail) {
  if (!Recorder::Get().on.load(std::memory_order_relaxed)) return;
  wire::Trace::Span& span = span_.emplace();
  span.set_name(absl::StrCat(what, detail.empty() ? "" : " ", detail));
  span.set_thread(gettid());
  span.set_start_micros(absl::ToUnixMicros(absl::Now()));
}

TraceSpan::~TraceSpan() {
  if (!span_) return;
  span_->set_micros(absl::ToUnixMicros(absl::Now()) - span_->start_micros());
  Recorder& recorder = Recorder::Get();
  const absl::MutexLock lock(recorder.mutex);
  if (recorder.on && recorder.trace.spans_size() < kMaxTraceSpans)
    recorder.trace.mutable_spans()->Add(*std::move(span_));
}

}  // namespace rankherd
