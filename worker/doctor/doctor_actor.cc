#include "worker/doctor/doctor_actor.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "actors/doctor.h"
#include "batch/batch_plan.h"
#include "collectives/communicator.h"
#include "common/file.h"
#include "common/status.h"
#include "models/rope.h"
#include "runtime/agent_link.h"
#include "worker/executor/executor.h"
#include "worker/memory/device.h"
#include "worker/trained/loss.h"

namespace rankherd {
namespace {

constexpr int kTimedAllReduces = 5;

// Returns a small model with seeded random weights, which are the same on every call and rank.
Weights TrialWeights() {
  const LayerSpec layer = {.mixer = AttentionSpec{.heads = 4, .kv_heads = 2, .head_dim = 64},
                           .mlp = MlpSpec{.size = 512}};
  const ModelConfig config = {.vocab_size = 512,
                              .hidden_size = 256,
                              .layers = {layer, layer},
                              .ropes = {{PlainFrequencies(1e4, 64)}},
                              .max_positions = 256,
                              .norm_eps = 1e-5};
  Weights weights = Weights::Zeros(WeightLayout(config), at::kFloat);
  const at::Generator random = at::detail::createCPUGenerator(/*seed_val=*/1);
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    for (const BlockLayout::Parameter& parameter : weights.layout->blocks[block].parameters) {
      const bool is_norm = parameter.shape.size() == 1;
      weights.Block(block)[parameter.id].normal_(is_norm ? 1 : 0, 0.03, random);
    }
  }
  return weights;
}

// Returns a micro-batch with two responses to one prompt.
wire::MicroBatch TrialBatch(int64_t vocab_size) {
  constexpr size_t kLength = 48;
  std::vector<int32_t> tokens(3 * kLength);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(i * i % vocab_size);
  const auto part = [&](size_t index) {
    return std::span(tokens).subspan(index * kLength, kLength);
  };
  const std::vector<SampleView> samples = {
      {.prompt = part(0), .response = part(1), .weight = 0.5F / kLength, .advantage = 1},
      {.prompt = part(0), .response = part(2), .weight = 0.5F / kLength, .advantage = -1}};
  return PlanBatches(ToSequences(samples), /*ranks=*/1, /*token_budget=*/4096)
      .front()
      .micro_batches.front();
}

// Returns the trial model's whole gradient, as one flat tensor on the CPU.
at::Tensor TrialGradient(at::Device device, at::ScalarType type) {
  Weights weights = TrialWeights();
  for (at::Tensor& block : weights.blocks) block = block.to(device, type);
  const ModelConfig& config = weights.layout->config;
  const DeviceMesh alone = {.device = device};
  const auto loss = [&](const wire::MicroBatch& batch, const at::Tensor& logprobs,
                        const at::Tensor& entropy) {
    return PolicyLoss(logprobs, entropy, batch, wire::BackwardRequest()).total;
  };
  const auto inspect = [](size_t /*block*/, const at::Tensor& /*gradient*/) {};
  GradientSum gradients(config, alone);
  MicroBatches batches;
  batches.Add(TrialBatch(config.vocab_size));
  ForwardAndBackward(weights, alone, batches, Pixels(), {.loss = loss, .inspect = inspect},
                     gradients);
  return at::cat(gradients.sum().blocks).cpu();
}

}  // namespace

wire::StepComparison CompareStepWithCpu(at::Device device) {
  const at::Tensor expected = TrialGradient(at::kCPU, at::kFloat);
  const auto error = [&](at::ScalarType type) {
    return ((TrialGradient(device, type) - expected).norm() / expected.norm()).item<double>();
  };
  wire::StepComparison comparison;
  comparison.set_fp32_error(error(at::kFloat));
  comparison.set_bf16_error(error(at::kBFloat16));
  return comparison;
}

// The line "Using network Socket" proves nothing, because NCCL picks a network even if no
// connection will use it.
bool NcclUsedSockets(std::string_view log) { return absl::StrContains(log, "via NET/Socket"); }

absl::StatusOr<std::unique_ptr<DoctorActor>> DoctorActor::Create(ActorContext& context,
                                                                 const wire::Nothing& /*config*/) {
  const fs::path scratch = AgentLink::Current()->assignment().scratch_folder();
  RH_TRY(MakeFolders(scratch));
  // NCCL has no call that tells which transports it chose, so its log is used. NCCL reads these
  // variables when it is first used.
  const fs::path log = scratch / "nccl.log";
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,NET", 1);
  setenv("NCCL_DEBUG_FILE", log.c_str(), 1);
  return std::unique_ptr<DoctorActor>(new DoctorActor(context, log));
}

DoctorActor::DoctorActor(ActorContext& context, fs::path nccl_log)
    : context_(context), device_(UseDevice(context.device())), nccl_log_(std::move(nccl_log)) {}

absl::StatusOr<wire::DeviceSurvey> DoctorActor::Survey(const wire::Nothing& /*request*/) {
  wire::DeviceSurvey survey;
  survey.set_node(AgentLink::Current()->assignment().node());
  survey.set_device(context_.device());
  survey.set_libraries(LibrariesFor(device_));
  return survey;
}

absl::StatusOr<wire::StepComparison> DoctorActor::CompareStep(const wire::Nothing& /*request*/) {
  return CompareStepWithCpu(device_);
}

absl::StatusOr<wire::AllReduceTrial> DoctorActor::AllReduce(const wire::Nothing& /*request*/) {
  RH_ASSIGN(const auto group, context_.JoinGroup(builtin::Doctor::kGroup));
  const auto ranks = Communicator::Connect(*group, device_);
  const int64_t bytes = (device_.is_cuda() ? 256 : 16) << 20;
  const at::Tensor data =
      at::full({bytes / 4}, ranks->rank() + 1, at::TensorOptions(device_).dtype(at::kInt));
  const int64_t sum = int64_t{ranks->size()} * (ranks->size() + 1) / 2;

  // The first all-reduce also sets up the connections, so it is checked but not timed.
  wire::AllReduceTrial trial;
  ranks->AllReduce(data, Reduction::kSum, "check").Wait();
  ranks->Settle();
  trial.set_right(data.eq(sum).all().item<bool>());
  data.zero_();
  ranks->Barrier("start").Wait();
  ranks->Settle();

  const absl::Time start = absl::Now();
  for (int i = 0; i < kTimedAllReduces; ++i)
    ranks->AllReduce(data, Reduction::kSum, "timed").Wait();
  ranks->Settle();
  trial.set_seconds(absl::ToDoubleSeconds(absl::Now() - start) / kTimedAllReduces);
  trial.set_bytes(bytes);
  trial.set_nccl_used_sockets(NcclUsedSockets(ReadFile(nccl_log_, 64 << 20).value_or("")));
  return trial;
}

}  // namespace rankherd
