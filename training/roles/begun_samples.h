// This file has what is needed to continue samples that a fault has interrupted.
#pragma once

#include <map>

#include "rankherd/wire/rollout.pb.h"

namespace rankherd {

struct BegunSample {
  wire::Completion completion;
  bool has_ended = false;
};
// The samples of one request that have any tokens, by their index in the request.
using BegunSamples = std::map<int, BegunSample>;

// Adds the tokens of `piece` to those of `whole`, which then ends as `piece` does.
void AppendPiece(const wire::Completion& piece, wire::Completion& whole);

// Returns a request for the rest of the one sample of `request` that has started with `begun`.
wire::GenerationRequest RequestForRest(wire::GenerationRequest request,
                                       const wire::Completion& begun);

}  // namespace rankherd
