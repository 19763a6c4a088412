// This file packs calls and replies of any size into frames of bounded size, and unpacks them.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "rankherd/wire/calls.pb.h"

namespace rankherd {

inline constexpr size_t kFrameBytes = 1 << 20;

// An Envelope is one call or reply. All calls of a broadcast share one payload.
struct Envelope {
  wire::CallHeader header;
  std::shared_ptr<const std::string> payload;
};

// Packs the envelopes into frames of at most about `frame_bytes`, and passes each frame to `write`.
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
