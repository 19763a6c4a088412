#include "training/roles/own_functions.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/escaping.h"
#include "common/status.h"
#include "job/roles.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// A request to the objective's process ends with the sequence that brings it to this many tokens.
constexpr size_t kObjectiveTokensPerCall = 1 << 16;

absl::StatusOr<nlohmann::json> AskOwnFunction(PythonProcess& host, std::string_view key,
                                              std::string_view operation,
                                              nlohmann::json arguments) {
  absl::StatusOr<nlohmann::json> result = host.Call(operation, std::move(arguments));
  ReportProgress();
  if (result.ok() || absl::IsInvalidArgument(result.status())) return result;
  const v1::Error::Kind kind = !host.IsAlive()       ? v1::Error::WORKER_CRASHED
                               : operation == "load" ? v1::Error::INVALID_JOB
                                                     : v1::Error::ACTOR_EXCEPTION;
  v1::Error error = MakeError(PythonProcess::KindOf(result.status(), kind),
                              Prefixed(key, result.status()).message());
  AddEvidence(error, "traceback", host.Traceback());
  return ToStatus(error);
}

absl::StatusOr<std::optional<PythonProcess>> LoadOwnFunction(const std::string& key,
                                                             const std::string& target,
                                                             const v1::JobSpec& job,
                                                             const std::string& copies) {
  if (target.find(':') == std::string::npos) return std::nullopt;
  const DeclaredWait wait(DeclaredWait::Limit::kStartup, "importing " + target);
  RH_ASSIGN(PythonProcess host,
            PythonProcess::StartHost("loss_host.py", job.interpreter(), copies));
  RH_TRY(AskOwnFunction(host, key, "load",
                        {{"key", key}, {"target", target}, {"has_reference", HasKlTerm(job)}}));
  return host;
}

std::vector<size_t> TrainedTokensOf(const Sequence& sequence) {
  std::vector<size_t> trained;
  for (size_t token = 0; token < sequence.weights.size(); ++token) {
    if (sequence.IsTarget(token) && sequence.weights[token] != 0) trained.push_back(token);
  }
  return trained;
}

// Returns the sequence's lists at its trained tokens. They travel as bytes, because JSON has no
// numbers that are not finite.
nlohmann::json ColumnsOf(const Sequence& sequence, const std::vector<float>& logprobs) {
  const std::vector<size_t> trained = TrainedTokensOf(sequence);
  nlohmann::json columns = nlohmann::json::object();
  for (const auto& [name, list] : {std::pair("logprobs", &logprobs),
                                   {"weights", &sequence.weights},
                                   {"advantages", &sequence.advantages},
                                   {"old_logprobs", &sequence.old_logprobs},
                                   {"ref_logprobs", &sequence.ref_logprobs},
                                   {"rollout_logprobs", &sequence.rollout_logprobs}}) {
    if (list->empty() || trained.empty()) continue;
    std::vector<float> values(trained.size());
    for (size_t i = 0; i < trained.size(); ++i) values[i] = (*list)[trained[i]];
    columns[name] = absl::Base64Escape(std::string_view(
        reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
  }
  return columns;
}

std::vector<float> SlopesIn(const nlohmann::json& encoded, const Sequence& sequence) {
  const std::vector<size_t> trained = TrainedTokensOf(sequence);
  std::string bytes;
  absl::Base64Unescape(encoded.get_ref<const std::string&>(), &bytes);
  bytes.resize(trained.size() * sizeof(float));
  std::vector<float> slopes(sequence.tokens.size());
  for (size_t i = 0; i < trained.size(); ++i)
    std::memcpy(&slopes[trained[i]], &bytes[i * sizeof(float)], sizeof(float));
  return slopes;
}

}  // namespace

absl::StatusOr<OwnFunctions> OwnFunctions::Load(const v1::JobSpec& job, const std::string& copies) {
  OwnFunctions functions;
  if (IsSupervised(job)) return functions;
  RH_ASSIGN(functions.objective_,
            LoadOwnFunction("grpo.objective", job.grpo().objective(), job, copies));
  RH_ASSIGN(functions.advantage_,
            LoadOwnFunction("grpo.advantage", job.grpo().advantage(), job, copies));
  return functions;
}

absl::StatusOr<OwnFunctions::Linearized> OwnFunctions::Linearize(
    std::span<const Sequence> sequences, const TokenLogProbs& logprobs, double importance_cap) {
  if (!objective_) return absl::FailedPreconditionError("grpo.objective names no Python function");
  Linearized found;
  double trained = 0;
  for (size_t next = 0; next < sequences.size();) {
    nlohmann::json responses = nlohmann::json::array();
    for (size_t tokens = 0; next < sequences.size() && tokens < kObjectiveTokensPerCall; ++next) {
      responses.push_back(ColumnsOf(sequences[next], logprobs[next]));
      tokens += sequences[next].tokens.size();
    }
    RH_ASSIGN(const nlohmann::json reply,
              AskOwnFunction(*objective_, "grpo.objective", "linearize",
                             {{"responses", std::move(responses)}, {"cap", importance_cap}}));
    for (const nlohmann::json& slopes : reply["slopes"])
      found.slopes.push_back(SlopesIn(slopes, sequences[found.slopes.size()]));
    found.loss += reply["loss"].get<double>();
    found.ppo_kl += reply["kl"].get<double>();
    trained += reply["tokens"].get<double>();
  }
  found.ppo_kl /= std::max(trained, 1.0);
  return found;
}

absl::StatusOr<std::vector<std::vector<double>>> OwnFunctions::Advantages(
    const std::vector<std::vector<double>>& groups) {
  if (!advantage_) return absl::FailedPreconditionError("grpo.advantage names no Python function");
  // A reward that is not finite becomes null in JSON.
  RH_ASSIGN(const nlohmann::json advantages,
            AskOwnFunction(*advantage_, "grpo.advantage", "advantages", {{"groups", groups}}));
  return advantages.get<std::vector<std::vector<double>>>();
}

}  // namespace rankherd
