#include "common/rpc/framing.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace rankherd {

void WriteFrames(const std::vector<Envelope>& envelopes,
                 absl::FunctionRef<void(const wire::Frame&)> write, size_t frame_bytes) {
  wire::Frame frame;
  size_t used = 0;
  for (const Envelope& envelope : envelopes) {
    std::string_view rest = *envelope.payload;
    do {
      wire::Frame::Piece& piece = *frame.add_pieces();
      piece.set_data(rest.substr(0, frame_bytes - used));
      rest.remove_prefix(piece.data().size());
      if (rest.empty()) *piece.mutable_header() = envelope.header;
      used += piece.ByteSizeLong();
      if (used >= frame_bytes) {
        write(frame);
        frame.Clear();
        used = 0;
      }
    } while (!rest.empty());
  }
  if (!frame.pieces().empty()) write(frame);
}

std::vector<Envelope> FrameReader::Read(const wire::Frame& frame) {
  std::vector<Envelope> complete;
  for (const wire::Frame::Piece& piece : frame.pieces()) {
    partial_ += piece.data();
    if (!piece.has_header()) continue;
    complete.push_back(
        {piece.header(), std::make_shared<std::string>(std::exchange(partial_, {}))});
  }
  return complete;
}

}  // namespace rankherd
