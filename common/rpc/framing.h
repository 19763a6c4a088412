// Packs calls and replies of any size into frames of bounded size, and takes them out again.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "rankherd/wire/calls.pb.h"

namespace rankherd {

inline constexpr size_t kFrameBytes = 1 << 20;

// A call or a reply. A broadcast shares one payload among all of its calls.
struct Envelope {
  wire::CallHeader header;
  std::shared_ptr<const std::string> payload;
};

// Passes `write` one frame at a time, each of about `frame_bytes` at most.
void WriteFrames(const std::vector<Envelope>& envelopes,
                 absl::FunctionRef<void(const wire::Frame&)> write,
                 size_t frame_bytes = kFrameBytes);

class FrameReader {
 public:
  // Returns the envelopes that `frame` completes.
  std::vector<Envelope> Read(const wire::Frame& frame);

 private:
  std::string partial_;
};

}  // namespace rankherd
