#include "training/roles/begun_samples.h"

#include "batch/version_spans.h"

namespace rankherd {

void AppendPiece(const wire::Completion& piece, wire::Completion& whole) {
  if (whole.tokens().empty()) return whole.CopyFrom(piece);
  whole.mutable_tokens()->MergeFrom(piece.tokens());
  whole.mutable_logprobs()->MergeFrom(piece.logprobs());
  for (const wire::Completion::VersionSpan& span : piece.versions())
    ExtendVersions(span.version(), span.tokens(), whole);
  whole.set_stopped(piece.stopped());
  whole.set_stop_string(piece.stop_string());
  // The routing of a request with one sample covers its prompt, and so the earlier tokens too.
  whole.set_routing(piece.routing());
}

wire::GenerationRequest RequestForRest(wire::GenerationRequest request,
                                       const wire::Completion& begun) {
  const uint64_t stream = request.random_streams(begun.sample());
  request.clear_random_streams();
  request.add_random_streams(stream);
  request.mutable_tokens()->MergeFrom(begun.tokens());
  request.set_drawn_before(begun.tokens_size());
  request.mutable_sampling()->set_max_new_tokens(request.sampling().max_new_tokens() -
                                                 begun.tokens_size());
  return request;
}

}  // namespace rankherd
