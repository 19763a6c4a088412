// This file defines the record of which experts tokens have visited, for routing replay.
//
// The record of one token has an int16, in the machine's byte order, for each of the token's
// choices in each MoE layer, in the order of the layers. Records of consecutive tokens lie back to
// back. A choice of -1 leaves the choice to the router.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace rankherd {

constexpr int64_t RoutingBytesPerToken(int64_t choices) { return 2 * choices; }

// SequenceRouting has the records of a sequence's first tokens, counted from the start of its
// prefix. They come in two pieces, so that the samples of a prompt can share the first.
struct SequenceRouting {
  // Appends the records of `count` tokens from the token `first` on. Those that this object lacks
  // leave every choice to the router.
  void AppendTo(std::string& records, int64_t token_bytes, int64_t first, int64_t count) const {
    const size_t end = records.size() + count * token_bytes;
    auto skipped = static_cast<size_t>(first * token_bytes);
    for (const std::string_view piece : {start, rest}) {
      if (skipped < piece.size()) records += piece.substr(skipped, end - records.size());
      skipped -= std::min(skipped, piece.size());
    }
    records.resize(end, '\xff');
  }

  std::string_view start = {};
  std::string_view rest = {};
};

}  // namespace rankherd
