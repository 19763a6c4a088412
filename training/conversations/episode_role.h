// EpisodeRole has the conversation host run a training job's episodes, and counts their failures.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "training/conversations/conversation_link.h"
#include "training/data/inputs.h"
#include "training/roles/trained_role.h"

namespace rankherd {

// Gives a link's host the model and the limits of the job's episodes.
absl::Status AttachEpisodes(ConversationLink& link, const v1::JobSpec& spec,
                            const JobInputs& inputs);
// Has a host that has outlived an earlier driver drop the episodes that were started after `step`,
// and those that have tokens from later weights than `version`.
void KeepEpisodesUpTo(int step, int64_t version, ConversationLink& link);

class EpisodeRole {
 public:
  // `epochs_per_step` is as in a ScoreRequest.
  EpisodeRole(const RoleContext& context, std::unique_ptr<ConversationLink> link,
              GenerationService& service, double epochs_per_step);

  // Returns the future of each prompt's episodes. `batch` has the prompts' first requests, and
  // `version` is that of the rollout's weights.
  std::vector<Future<std::vector<Completion>>> Run(std::span<const Prompt> prompts,
                                                   GenerationService::Batch batch, int scored_step,
                                                   int64_t version,
                                                   const std::optional<FailureBudget>& budget);

  // Lets the host forget the episodes that no later driver could ask for again.
  void BeginStep(int step);

 private:
  const RoleContext& context_;
  GenerationService& service_;
  const std::unique_ptr<ConversationLink> link_;
  const double epochs_per_step_;
  bool has_begun_a_step_ = false;
};

}  // namespace rankherd
