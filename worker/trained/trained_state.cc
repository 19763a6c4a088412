#include "worker/trained/trained_state.h"

#include <cmath>
#include <utility>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "storage/checkpoint_writer.h"
#include "worker/checkpoint/adapters.h"
#include "worker/checkpoint/load.h"
#include "worker/memory/device.h"
#include "worker/parallel/digest.h"
#include "worker/parallel/replica_check.h"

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

// Completes each of `wholes` with the other replicas' shards. `shards` are views of this rank's
// own.
absl::Status GatherShards(const DeviceMesh& mesh, const std::vector<Weights>& shards,
                          const std::vector<Weights>& wholes) {
  const at::Tensor damaged = at::zeros({1}, at::TensorOptions(mesh.device).dtype(at::kBool));
  const auto checksum = [](const at::Tensor& values) {
    return values.view(at::kLong).sum(0, /*keepdim=*/true);
  };
  for (size_t state = 0; state < wholes.size(); ++state) {
    for (size_t block = 0; block < wholes[state].blocks.size(); ++block) {
      const at::Tensor& whole = wholes[state].blocks[block];
      if (shards[state].blocks[block].numel() == whole.numel()) continue;
      ReportProgressOn(mesh.device);
      const ProcessGroup& replicas = mesh.ReplicasOf(wholes[state].layout->blocks[block]);
      const at::Tensor own = shards[state].blocks[block].to(mesh.device);
      const at::Tensor gathered = replicas.AllGather(own, "restore");
      damaged.logical_or_(checksum(gathered) != replicas.AllReduce(checksum(own), "restore.sum"));
      whole.copy_(gathered);
    }
  }
  mesh.Settle();
  return damaged.item<bool>() ? DamagedInTransit() : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<TrainedState>> TrainedState::Load(
    const std::filesystem::path& model, const wire::TrainedConfig& config, const DeviceMesh& mesh,
    std::shared_ptr<PagePinner> pinner) {
  RH_ASSIGN(const ModelConfig shape, ReadTrainedConfig(model, config.model()));
  std::shared_ptr<TrainedState> state(new TrainedState(shape, config, mesh, std::move(pinner)));
  if (!config.will_restore()) {
    RH_TRY(LoadInto(state->master_, model));
    RH_TRY(InitializeAdapters(state->master_, config.adapters()));
    state->master_.version = 0;
  }
  const OffloadedWeights::Lease compute = state->compute_->Fetch();
  RH_TRY(LoadFrozen(*compute, model));
  state->compute_->WriteBack();
  return state;
}

TrainedState::TrainedState(const ModelConfig& model, const wire::TrainedConfig& config,
                           const DeviceMesh& mesh, std::shared_ptr<PagePinner> pinner)
    : adapter_start_(config.adapters()),
      will_save_(config.will_save()),
      host_(std::move(pinner), config.host()),
      compute_(std::make_shared<OffloadedWeights>(
          Weights::Zeros(WeightLayout(model, Partition::OfWeights(mesh.shape), mesh.rank),
                         at::TensorOptions(mesh.device).dtype(ComputeType(config.model()))),
          host_.ForOffload())),
      master_(NewMaster(compute_->weights(), mesh.shape, host_.ForOffload())),
      optimizer_(master_, config.optimizer(), host_.ForOffload(), mesh.device),
      shard_layout_(std::make_shared<ShardLayout>(model, master_.layout->partition, mesh.rank)),
      snapshotter_(master_.options().device(), host_) {}

void TrainedState::Publish(const DeviceMesh& mesh) {
  const OffloadedWeights::Lease compute = compute_->Fetch();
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
      const at::Tensor shard =
          at::empty(from.sizes(), to.options()).copy_(from, /*non_blocking=*/true);
      mesh.ReplicasOf(layout).StartAllGather(to, shard, layout.name + ".update").Wait();
    }
  }
  mesh.Settle();
  compute_->WriteBack();
  compute->version = master_.version;
  if (host_.ForOffload() != nullptr || compute->options().dtype() != at::kFloat)
    master_checksums_.emplace(master_);
  compute_->Seal();
}

absl::Status TrainedState::Verify() {
  absl::Status status = compute_->Verify();
  if (master_checksums_) status.Update(master_checksums_->Verify(master_));
  is_corrupt_ = !status.ok();
  return status;
}

std::optional<wire::UpdateReply::Disagreement> TrainedState::CompareWithReplicas(
    const DeviceMesh& mesh) const {
  std::optional<wire::UpdateReply::Disagreement> first;
  for (const bool experts : {false, true}) {
    std::vector<uint64_t> by_tensor;
    for (const std::optional<WeightChecksums>* sums :
         {&compute_->checksums(), &master_checksums_}) {
      if (*sums) (*sums)->AddReplicated(experts, by_tensor);
    }
    auto found = CompareReplicas(mesh, experts ? mesh.expert_replicas : mesh.replicas,
                                 *master_.layout, by_tensor);
    if (!first) first = std::move(found);
  }
  return first;
}

void TrainedState::Update(Weights& gradient, double norm, double lr) {
  const int64_t version = master_.version;
  BeginChange();
  changed_ |= std::isfinite(norm);
  if (std::isfinite(norm)) optimizer_.Step(master_, gradient, norm, lr);
  master_.version = version + 1;
}

void TrainedState::Commit(const wire::CommitRequest& request, wire::ShardLabel label,
                          const Responder<wire::CommitReply>& responder) {
  committed_ = request.step();
  changed_ = false;
  if (request.snapshot() == 0) {
    // If the memory cannot be had, the save reports that.
    if (will_save_) snapshotter_.ReservePrivate(shard_layout_->bytes()).IgnoreError();
    return responder.Send(wire::CommitReply());
  }
  label.set_rank(master_.layout->rank);
  label.set_optimizer_steps(optimizer_.steps());
  snapshotter_.Take(ShardOf(label.rank()), label, request, responder);
}

wire::HeldState TrainedState::Describe() const {
  wire::HeldState held;
  // A state without checksums was being changed, and an aborted collective may have left garbage.
  held.set_weight_version(compute_->checksums() && !is_corrupt_ ? master_.version : -1);
  if (committed_) *held.mutable_committed() = *committed_;
  return held;
}

std::vector<Weights> TrainedState::States() const {
  return {master_, optimizer_.first_moments(), optimizer_.second_moments()};
}

Snapshotter::Shard TrainedState::ShardOf(int rank) const {
  const WeightLayout& own = *master_.layout;
  Snapshotter::Shard shard = {shard_layout_, States(), {}};
  if (rank != own.rank) {
    shard.layout = std::make_shared<ShardLayout>(own.config, own.partition, rank);
    const auto of_replica = std::make_shared<WeightLayout>(own.config, own.partition, rank);
    for (Weights& state : shard.states) state.layout = of_replica;
  }
  for (Weights& state : shard.states) state = state.ViewAs(own.partition.Divided());
  const std::optional<WeightChecksums>& sums =
      master_checksums_ ? master_checksums_ : compute_->checksums();
  for (size_t block = 0; sums && rank == own.rank && block < own.blocks.size(); ++block)
    shard.weight_checksums.push_back(own.Holds(block) ? sums->OfOwnShard(block) : 0);
  return shard;
}

void TrainedState::BeginChange() {
  snapshotter_.DropCopy();
  compute_->Unseal();
  master_checksums_.reset();
  master_.version = -1;
}

void TrainedState::Invalidate() {
  BeginChange();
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

absl::StatusOr<wire::RestoreReply> TrainedState::RestoreSnapshot(
    const DeviceMesh& mesh, const wire::RestoreRequest& request) {
  Invalidate();
  const Snapshotter::Shard shard = ShardOf(mesh.rank);
  absl::Status read = RestoreShard(shard, request.shards());
  if (absl::IsUnavailable(read)) return read;
  wire::RestoreReply reply;
  if (!read.ok()) reply.set_damage(ValidUtf8(read.message()));
  if (mesh.all.Agree(read.ok() ? 1 : 0, Reduction::kMin, "restored") == 0) return reply;

  RH_TRY(GatherShards(mesh, shard.states, States()));
  optimizer_.set_steps(request.state().optimizer_steps());
  master_.version = request.state().weight_version();
  return reply;
}

wire::SaveStarted TrainedState::Save(const std::filesystem::path& folder, const std::string& prefix,
                                     int rank) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "waiting for the save of an earlier driver");
  while (saver_.busy()) absl::SleepFor(absl::Milliseconds(10));
  const Snapshotter::Shard shard = ShardOf(rank);
  saver_.Start(shard.layout, snapshotter_.CopyFor(shard), RankFileIn(folder, prefix, rank));
  wire::SaveStarted started;
  started.set_optimizer_steps(optimizer_.steps());
  return started;
}

}  // namespace rankherd
