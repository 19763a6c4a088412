#include "worker/trained/trained_state.h"

#include <cmath>
#include <utility>

#include "absl/time/clock.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "worker/checkpoint/adapters.h"
#include "worker/checkpoint/load.h"
#include "worker/memory/device.h"
#include "worker/parallel/digest.h"

namespace rankherd {
namespace {

Weights NewMaster(const Weights& compute, const Mesh& mesh, HostMemory* host) {
  const Partition updated = Partition::OfOptimizer(mesh);
  const WeightLayout layout(compute.layout->config, updated, compute.layout->rank);
  if (host != nullptr) return host->Zeros(layout, at::kFloat);
  return compute.blocks.front().scalar_type() == at::kFloat
             ? compute.ViewAs(updated)
             : Weights::Zeros(layout, compute.options().dtype(at::kFloat));
}

}  // namespace

absl::StatusOr<std::shared_ptr<TrainedState>> TrainedState::Load(
    const std::filesystem::path& model, const wire::TrainedConfig& config, const DeviceMesh& mesh,
    std::shared_ptr<PagePinner> pinner) {
  RH_ASSIGN(const ModelConfig shape, ReadTrainedConfig(model, config.model()));
  std::shared_ptr<TrainedState> state(new TrainedState(shape, config, mesh, std::move(pinner)));
  RH_TRY(LoadInto(state->master_, model));
  RH_TRY(InitializeAdapters(state->master_, config.adapters()));
  const OffloadedWeights::Lease compute = state->compute_->Fetch();
  RH_TRY(LoadFrozen(*compute, model));
  state->compute_->WriteBack();
  state->master_.version = 0;
  return state;
}

TrainedState::TrainedState(const ModelConfig& model, const wire::TrainedConfig& config,
                           const DeviceMesh& mesh, std::shared_ptr<PagePinner> pinner)
    : adapter_start_(config.adapters()),
      host_(std::move(pinner), config.host()),
      compute_(std::make_shared<OffloadedWeights>(
          Weights::Zeros(WeightLayout(model, Partition::OfWeights(mesh.shape), mesh.rank),
                         at::TensorOptions(mesh.device).dtype(ComputeType(config.model()))),
          host_.ForOffload())),
      master_(NewMaster(compute_->weights(), mesh.shape, host_.ForOffload())),
      optimizer_(master_, config.optimizer(), host_.ForOffload(), mesh.device) {
  if (config.will_save()) saver_.emplace(*master_.layout, host_);
}

void TrainedState::Publish(const DeviceMesh& mesh) {
  const OffloadedWeights::Lease compute = compute_->Fetch();
  const int64_t version = master_.version;
  for (size_t block = 0; block < master_.blocks.size(); ++block) {
    const at::Tensor& from = master_.blocks[block];
    const at::Tensor& to = compute->blocks[block];
    if (from.numel() == 0 || (to.device() == from.device() && to.is_set_to(from))) continue;
    ReportProgressOn(to.device());
    // A blocking copy from the host would convert to bf16 on the host, in pageable memory. A
    // non-blocking copy converts on the GPU, and WriteBack() waits for it.
    if (to.numel() == from.numel()) {
      to.copy_(from, /*non_blocking=*/true);
    } else {
      const BlockLayout& layout = master_.layout->blocks[block];
      // In fp32, the master weights are a view of the all-gather's output, where an abort can leave
      // garbage. So they count as invalid until the all-gather has completed.
      if (from.is_alias_of(to)) master_.version = -1;
      const at::Tensor shard =
          at::empty(from.sizes(), to.options()).copy_(from, /*non_blocking=*/true);
      mesh.ReplicasOf(layout).StartAllGather(to, shard, layout.name + ".update").Wait();
    }
  }
  mesh.Settle();
  compute_->WriteBack();
  compute->version = master_.version = version;
}

void TrainedState::Update(Weights& gradient, double norm, double lr) {
  const int64_t version = std::exchange(master_.version, -1);
  changed_ |= std::isfinite(norm);
  if (std::isfinite(norm)) optimizer_.Step(master_, gradient, norm, lr);
  master_.version = version + 1;
}

wire::HeldState TrainedState::Describe() const {
  wire::HeldState held;
  held.set_weight_version(master_.version);
  if (committed_) *held.mutable_committed() = *committed_;
  return held;
}

std::vector<Weights> TrainedState::States() const {
  return {master_, optimizer_.first_moments(), optimizer_.second_moments()};
}

void TrainedState::Invalidate() {
  master_.version = -1;
  committed_.reset();
}

absl::Status TrainedState::Reload(const std::filesystem::path& model) {
  Invalidate();
  for (const Weights& state : States()) at::_foreach_zero_(state.blocks);
  RH_TRY(LoadInto(master_, model));
  RH_TRY(InitializeAdapters(master_, adapter_start_));
  optimizer_.set_steps(0);
  master_.version = 0;
  return absl::OkStatus();
}

absl::Status TrainedState::Restore(const wire::RestoreRequest& request) {
  Invalidate();
  RH_TRY(RestoreStates(request.folder(), request.state(), States()));
  optimizer_.set_steps(request.state().optimizer_steps());
  master_.version = request.state().weight_version();
  return absl::OkStatus();
}

absl::Status TrainedState::Refill(const DeviceMesh& mesh, const wire::RefillRequest& request) {
  const bool is_whole = master_.version == request.weight_version();
  if (!is_whole) Invalidate();
  const at::Tensor damaged = at::zeros({1}, at::TensorOptions(mesh.device).dtype(at::kBool));
  for (const Weights& state : States()) {
    for (size_t index = 0; index < state.blocks.size(); ++index) {
      const BlockLayout& layout = state.layout->blocks[index];
      const int source = layout.kind == BlockLayout::Kind::kExperts
                             ? request.expert_sources(mesh.rank)
                             : request.sources(mesh.rank);
      if (source < 0 || !state.layout->Holds(index)) continue;
      const at::Tensor& block = state.blocks[index];
      const ProcessGroup& replicas = mesh.ReplicasOf(layout);
      // An aborted broadcast leaves garbage in its buffers, so nothing is received in place. A rank
      // whose state is intact must keep it intact even if a second fault interrupts this recovery.
      const at::Tensor buffer = replicas.rank() == source
                                    ? block.to(mesh.device)
                                    : at::empty(block.sizes(), block.options().device(mesh.device));
      replicas.Broadcast(buffer, source, "refill");
      const at::Tensor checksum = buffer.view(at::kLong).sum(0, /*keepdim=*/true);
      const at::Tensor sent = checksum.clone();
      replicas.Broadcast(sent, source, "refill.checksum");
      damaged.logical_or_(checksum != sent);
      if (!is_whole) block.copy_(buffer);
    }
  }
  if (request.sources(mesh.rank) >= 0) {
    optimizer_.set_steps(
        mesh.replicas.Agree(is_whole ? optimizer_.steps() : 0, Reduction::kMax, "refill.steps"));
  }
  mesh.Settle();
  if (damaged.item<bool>()) return DamagedInTransit();
  master_.version = request.weight_version();
  return absl::OkStatus();
}

wire::SaveStarted TrainedState::Save(const std::filesystem::path& folder, const std::string& prefix,
                                     int rank) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "waiting for the save of an earlier driver");
  while (saver_ && saver_->busy()) absl::SleepFor(absl::Milliseconds(10));
  std::vector<Weights> states = States();
  for (Weights& state : states) {
    if (state.layout->rank != rank)
      state.layout =
          std::make_shared<WeightLayout>(state.layout->config, state.layout->partition, rank);
  }
  if (!saver_ || saver_->rank() != rank) saver_.emplace(*states.front().layout, host_);
  saver_->Start(states, folder / absl::StrCat(prefix, "rank-", rank, ".safetensors"));
  wire::SaveStarted started;
  started.set_optimizer_steps(optimizer_.steps());
  return started;
}

}  // namespace rankherd
