#include "training/roles/reward_models.h"

#include <algorithm>

#include "common/status.h"

namespace rankherd {
namespace {

using Tokens = std::vector<int32_t>;

// Appends a sequence for each text of one prompt. Its only target follows the token that
// transformers scores, which is the last that is not padding. The texts share their common start.
void AddSequences(std::vector<Tokens> texts, const ModelConfig& config,
                  std::vector<Sequence>& sequences) {
  for (Tokens& text : texts) {
    while (text.size() > 1 && text.back() == config.padding_token) text.pop_back();
  }
  Tokens common = texts.front();
  for (const Tokens& text : texts) {
    common.erase(std::ranges::mismatch(common, text).in1, common.end());
    // A long text has LongRoPE's long factors from its start, so it cannot share that start.
    if (!CheckSequenceLength(config, std::ssize(text)).ok()) common.clear();
  }
  const auto shared = std::make_shared<const Prefix>(Prefix{common});
  for (Tokens& text : texts) {
    Sequence& sequence = sequences.emplace_back(Sequence{shared});
    if (common.empty()) {
      sequence.prefix = std::make_shared<const Prefix>(Prefix{std::move(text)});
    } else {
      sequence.tokens.assign(text.begin() + std::ssize(common), text.end());
    }
    sequence.mask.resize(sequence.tokens.size());
    sequence.tokens.push_back(0);
    sequence.mask.push_back(true);
  }
}

}  // namespace

RewardModels::RewardModels(const RoleContext& context, const ModelActors& models, JobInputs& inputs)
    : context_(context), inputs_(inputs) {
  for (const FrozenActors& model : models.frozen) {
    if (model.role.kind == RoleSpec::Kind::kRewardModel) models_.push_back(&model);
  }
}

absl::StatusOr<std::vector<Future<std::vector<Score>>>> RewardModels::Ask(
    std::span<const wire::ScoreRequest::PromptGroup> groups) {
  std::vector<Future<std::vector<Score>>> scores;
  for (const FrozenActors* model : models_) {
    std::vector<Sequence> sequences;
    for (const wire::ScoreRequest::PromptGroup& group : groups) {
      RH_ASSIGN(std::vector<Tokens> texts, inputs_.EncodeForScoring(model->role.name, group));
      AddSequences(std::move(texts), model->config, sequences);
    }
    scores.push_back(AskOne(*model, sequences));
  }
  return scores;
}

Future<std::vector<Score>> RewardModels::AskOne(const FrozenActors& model,
                                                std::span<const Sequence> sequences) {
  const std::string& role = model.role.name;
  wire::LogProbsRequest request;
  *request.mutable_drills() = context_.step.TakeDrills(role);
  const v1::JobSpec::Reward& keys = context_.spec.reward(model.role.entry);
  return RunForward(context_, model, builtin::FrozenModel::kScore, sequences, request, role)
      .Then([name = keys.has_name() ? keys.name() : role,
             weight = keys.weight()](const TokenLogProbs& outputs) {
        std::vector<Score> scores;
        scores.reserve(outputs.size());
        for (const std::vector<float>& output : outputs)
          scores.push_back({.total = weight * output.back(), .figures = {{name, output.back()}}});
        return scores;
      });
}

}  // namespace rankherd
