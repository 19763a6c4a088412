#include "training/recovery/progress_keeper.h"

#include <utility>

namespace rankherd {

ProgressKeeper::ProgressKeeper(KeptSamples& kept, int step, std::string key,
                               const BegunSamples& begun, absl::Time now)
    : kept_(kept), step_(step), key_(std::move(key)), launch_(kept.NewLaunch()), flushed_(now) {
  // The next driver reads only the latest launch, so that must start with all that it continues.
  for (const auto& [sample, so_far] : begun) Collect(so_far.completion, so_far.has_ended);
  if (!begun.empty()) Flush(now);
}

void ProgressKeeper::Add(const wire::Completion& piece, bool has_ended, absl::Time now) {
  Collect(piece, has_ended);
  if (now - flushed_ >= kPeriod) Flush(now);
}

void ProgressKeeper::Collect(const wire::Completion& piece, bool has_ended) {
  const auto [entry, is_new] = collected_.try_emplace(piece.sample());
  wire::KeptResult::Piece& collected = entry->second;
  if (has_ended) {
    collected.Clear();
  } else if (is_new) {
    collected.set_first_token(lengths_[piece.sample()]);
  }
  collected.set_has_ended(has_ended);
  AppendPiece(piece, *collected.mutable_completion());
  lengths_[piece.sample()] = collected.first_token() + collected.completion().tokens_size();
}

void ProgressKeeper::Flush(absl::Time now) {
  wire::KeptResult result;
  result.set_key(key_);
  result.set_launch(launch_);
  for (auto& [sample, piece] : std::exchange(collected_, {}))
    *result.add_pieces() = std::move(piece);
  kept_.Keep(step_, std::move(result));
  flushed_ = now;
}

}  // namespace rankherd
