// rankherd-sft is the driver of supervised fine-tuning. Each step makes one update, which lowers
// the mean cross-entropy of the trained tokens in the step's rows.
#include <algorithm>
#include <numeric>

#include "absl/strings/str_format.h"
#include "rankherd/training.h"

namespace rankherd {
namespace {

// A validation reads this many rows at a time, or as many as a step has if that is more.
constexpr int kMinValidationRows = 256;

struct Batch {
  std::vector<Sequence> sequences;
  int64_t tokens = 0;
  int64_t targets = 0;
};

// The tokens before a demonstration's first target are its prefix. Adjacent rows that have the same
// prefix share it.
Batch BatchOf(const std::vector<Prompt>& rows) {
  Batch batch;
  SharedPrefix prefix;
  for (const Prompt& row : rows) {
    for (const auto& [tokens, mask] : row.demonstrations) {
      const auto start = std::ranges::find(mask, true) - mask.begin();
      std::vector<int32_t> read(tokens.begin(), tokens.begin() + start);
      if (prefix == nullptr || prefix->tokens != read)
        prefix = std::make_shared<const Prefix>(Prefix{std::move(read)});
      batch.sequences.push_back(
          {prefix, {tokens.begin() + start, tokens.end()}, {mask.begin() + start, mask.end()}});
      batch.tokens += std::ssize(tokens);
      batch.targets += std::ranges::count(mask, true);
    }
  }
  return batch;
}

double SumOf(const TokenLogProbs& logprobs) {
  double sum = 0;
  for (const std::vector<float>& own : logprobs) sum = std::accumulate(own.begin(), own.end(), sum);
  return sum;
}

std::vector<Metrics> SampleLines(const std::vector<Prompt>& rows, const TokenLogProbs& logprobs) {
  std::vector<Metrics> lines;
  for (const Prompt& row : rows) {
    for (const auto& [tokens, mask] : row.demonstrations) {
      const double sum = SumOf({logprobs[lines.size()]});
      lines.push_back({{"row", row.row},
                       {"input_ids", tokens},
                       {"loss_mask", std::vector<int>(mask.begin(), mask.end())},
                       {"loss", -sum / static_cast<double>(std::ranges::count(mask, true))}});
    }
  }
  return lines;
}

absl::StatusOr<StepResult> RunStep(Training& training) {
  RH_ASSIGN(const std::vector<Prompt> rows,
            training.data().Draw(training.spec().data().prompts_per_step()));
  Batch batch = BatchOf(rows);
  for (Sequence& sequence : batch.sequences)
    sequence.weights.assign(sequence.tokens.size(), -1.0F / static_cast<float>(batch.targets));

  RH_TRY(training.EnterPhase(kTrainPhase));
  RH_ASSIGN(const BackwardResult backward,
            training.policy().Backward(batch.sequences, {.objective = "linear"}).Get());
  RH_ASSIGN(const UpdateResult update, training.policy().Update());

  StepResult result = {.tokens = batch.tokens};
  result.metrics = {{"train/loss", backward.pg_loss},
                    {"train/entropy", backward.entropy},
                    {"train/grad_norm", update.grad_norm},
                    {"train/lr", update.lr},
                    {"train/trained_tokens", batch.targets}};
  if (training.spec().log().samples()) result.samples = SampleLines(rows, backward.logprobs);
  if (update.skipped) result.no_update = "its gradient was not finite";
  v1::StepReport::Figure& figure = *result.report.add_figures();
  figure.set_name("loss");
  figure.set_value(backward.pg_loss);
  *result.report.add_curves() = figure;
  return result;
}

absl::StatusOr<Metrics> Validate(Training& training, int step) {
  const int size = training.data().size(Dataset::Split::kValidation);
  const int at_once = std::max(kMinValidationRows, training.spec().data().prompts_per_step());
  double sum = 0;
  int64_t targets = 0;
  for (int first = 0; first < size; first += at_once) {
    RH_TRY(training.EnterPhase("validate"));
    RH_ASSIGN(
        const std::vector<Prompt> rows,
        training.data().Read(Dataset::Split::kValidation, first, std::min(at_once, size - first)));
    const Batch batch = BatchOf(rows);
    RH_ASSIGN(const TokenLogProbs logprobs,
              training.policy().LogProbs(batch.sequences, /*temperature=*/1).Get());
    sum += SumOf(logprobs);
    targets += batch.targets;
  }
  const double loss = -sum / static_cast<double>(targets);
  training.job().Say(
      absl::StrFormat("validation %s:  loss %.4f",
                      step == 0 ? "before training" : absl::StrCat("after step ", step), loss));
  return Metrics{{"val/loss", loss}};
}

absl::Status RunSft(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  return training->Run({.step = [&](int /*step*/) { return RunStep(*training); },
                        .validate = [&](int step) { return Validate(*training, step); }});
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunSft); }
