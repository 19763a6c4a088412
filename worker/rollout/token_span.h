// This file defines TokenSpan, which is the part of one sequence that a pass of generation
// computes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "batch/batch_images.h"
#include "batch/decode_scheduler.h"
#include "rankherd/wire/rollout.pb.h"

namespace rankherd {

struct TokenSpan : DecodeScheduler::Span {
  int32_t TokenAt(int64_t index) const {
    return index < prompt->tokens_size() ? prompt->tokens(static_cast<int>(index))
                                         : response[index - prompt->tokens_size()];
  }

  // Returns whether the span is one token of text, which can attend to the cache in place.
  bool IsDecoded() const {
    return count == 1 && std::ranges::none_of(prompt->images(), [&](const wire::Image& image) {
             return first >= image.start() && first < image.start() + TokensOf(image);
           });
  }

  const wire::GenerationRequest* prompt;
  std::span<const int32_t> response;
  // These are the pages for full attention and for the window. Both end with the span's own tokens.
  const BlockTable* table;
  const BlockTable* window;
  // If the host has not read the span's one token yet, this is the index of the draw in the
  // previous pass that gives it.
  std::optional<int64_t> drawn_by = {};
};

}  // namespace rankherd
