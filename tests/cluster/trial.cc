#include "tests/cluster/trial.h"

#include <fcntl.h>

#include <cmath>

#include "storage/weight_files.h"
#include "tests/cluster/harness.h"
#include "tests/cluster/test_actors.h"

namespace rankherd {
namespace {

const Gang& WideGang() {
  static const auto* const gang = new Gang(
      ValueOrThrow(ThisJob().Spawn({.name = std::string(kWideGang), .program = "test-worker"})));
  return *gang;
}

const ActorGroup<Models>& WideActors() {
  static const auto* const actors =
      new ActorGroup<Models>(ValueOrThrow(WideGang().Create<Models>("models", {}).Get()));
  return *actors;
}

template <class Request, class Reply>
std::vector<Reply> CallEach(Method<Models, Request, Reply> method,
                            const std::vector<Request>& requests) {
  std::vector<Future<Reply>> calls;
  calls.reserve(requests.size());
  for (int rank = 0; rank < std::ssize(requests); ++rank)
    calls.push_back(WideActors().Call(rank, method, requests[rank]));
  std::vector<Reply> replies;
  replies.reserve(calls.size());
  for (const Future<Reply>& call : calls) replies.push_back(ValueOrThrow(call.Get()));
  return replies;
}

template <class Request, class Reply>
std::vector<Reply> CallAll(Method<Models, Request, Reply> method, const Request& request,
                           const Mesh& mesh) {
  return CallEach(method, std::vector(mesh.ranks(), request));
}

wire::WeightVersion VersionOf(int64_t number) {
  wire::WeightVersion version;
  version.set_version(number);
  return version;
}

std::vector<float> InSampleOrder(const PlannedBatch& batch,
                                 std::span<const wire::LogProbs> by_rank) {
  std::vector<float> all;
  for (const std::vector<float>& sample : ValueOrThrow(batch.BySequence(by_rank)))
    all.insert(all.end(), sample.begin(), sample.end());
  return all;
}

double SquaredDistance(const std::vector<float>& a, const std::vector<float>& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - (b.empty() ? 0 : b.at(i)), 2);
  return sum;
}

}  // namespace

Tensors ReadTensors(const fs::path& folder) {
  Tensors tensors;
  const WeightLayout layout(ValueOrThrow(ReadModelConfig(folder)));
  for (const auto& [name, stored] : ValueOrThrow(LocateWeights(folder, layout))) {
    std::vector<float> part(stored.bytes / sizeof(float));
    const File file = ValueOrThrow(File::Open(stored.file, O_RDONLY));
    EXPECT_EQ(ValueOrThrow(file.ReadAt(stored.offset, part.data(), stored.bytes)), stored.bytes);
    std::vector<float>& values = tensors[name];
    const auto [row, rows, column, columns] = stored.box;
    for (int64_t i = 0; i < std::ssize(part); ++i)
      values.push_back(part[stored.transposed ? i % columns * rows + i / columns : i]);
  }
  return tensors;
}

std::pair<double, std::string> WorstError(const Tensors& found, const Tensors& truth,
                                          double floor) {
  double all = 0;
  for (const auto& [name, values] : truth) all += SquaredDistance(values, {});
  std::pair<double, std::string> worst;
  for (const auto& [name, values] : truth) {
    const double error = std::sqrt(SquaredDistance(values, found.at(name)) /
                                   std::max(SquaredDistance(values, {}), floor * floor * all));
    worst = std::max(worst, {std::isnan(error) ? INFINITY : error, name});
  }
  return worst;
}

std::string Describe(const Layout& layout) {
  return absl::StrCat(Describe(layout.mesh), layout.recompute ? ", checkpointing" : "",
                      layout.bf16 ? ", bf16" : "", ", ", layout.token_budget, " tokens");
}

Trial::Trial(fs::path model, Layout layout) : model_(std::move(model)), layout_(std::move(layout)) {
  wire::TrainedConfig config;
  *config.mutable_model() = Source();
  *config.mutable_mesh() =
      ValueOrThrow(CreateMesh(ThisJob(), WideGang(), "policy", layout_.mesh, Use::kTraining));
  config.set_activation_checkpointing(layout_.recompute);
  config.mutable_optimizer()->set_lr(0.01);
  config.mutable_optimizer()->set_weight_decay(0.01);
  config.mutable_optimizer()->set_grad_clip(1);
  CallAll(Models::kStartPolicy, config, layout_.mesh);
}

Trial::~Trial() {
  EXPECT_OK(Catch([&] { CallAll(Models::kStop, wire::Nothing(), layout_.mesh); }));
}

wire::ModelSource Trial::Source() const {
  wire::ModelSource source;
  source.set_folder(model_.string());
  source.set_bf16(layout_.bf16);
  source.mutable_trained()->set_freeze_vision(layout_.freeze_vision);
  return source;
}

Findings Trial::Backward(const Samples& samples) {
  const PlannedBatch batch(samples.sequences(), layout_.mesh, layout_.token_budget);
  wire::BackwardRequest settings = Samples::Settings();
  settings.set_live_targets(samples.targets());
  const auto replies = CallEach(Models::kBackward, Unshared(batch.Requests(settings)));
  std::vector<wire::LogProbs> logprobs(replies.size());
  std::ranges::transform(replies, logprobs.begin(), &wire::BackwardReply::logprobs);
  Findings findings = Collect(replies);
  findings.logprobs = InSampleOrder(batch, logprobs);
  return findings;
}

Tensors Trial::Accumulate(const std::vector<std::vector<Sequence>>& parts, double scale) {
  wire::BackwardRequest settings = Samples::Settings();
  for (const std::vector<Sequence>& part : parts) {
    const PlannedBatch batch(part, layout_.mesh, layout_.token_budget);
    CallEach(Models::kBackward, Unshared(batch.Requests(settings)));
    settings.set_accumulate(true);
  }
  wire::ScaleRequest scaling;
  scaling.set_factor(scale);
  CallAll(Models::kScale, scaling, layout_.mesh);
  return ReadTensors(Export(/*gradient=*/true));
}

Findings Trial::Backward(const wire::MicroBatch& batch) {
  wire::BackwardRequest request = Samples::Settings();
  *request.add_micro_batches() = batch;
  const auto replies = CallAll(Models::kBackward, request, layout_.mesh);
  Findings findings = Collect(replies);
  findings.logprobs.resize(batch.target_tokens_size());
  for (const wire::BackwardReply& reply : replies) {
    for (int i = 0; i < reply.logprobs().values_size(); ++i)
      findings.logprobs[i] += reply.logprobs().values(i);
  }
  return findings;
}

Findings Trial::Collect(const std::vector<wire::BackwardReply>& replies) {
  Findings findings = {.gradient = ReadTensors(Export(/*gradient=*/true)), .logprobs = {}};
  for (const wire::BackwardReply& reply : replies) {
    findings.policy_loss += reply.metrics().contains("pg_loss") ? reply.metrics().at("pg_loss") : 0;
    findings.entropy += reply.metrics().contains("entropy") ? reply.metrics().at("entropy") : 0;
  }
  return findings;
}

double Trial::Update() {
  wire::UpdateRequest request;
  request.set_version(++version_);
  const auto replies = CallAll(Models::kUpdate, request, layout_.mesh);
  for (const wire::UpdateReply& reply : replies) {
    EXPECT_EQ(reply.grad_norm(), replies[0].grad_norm());
    EXPECT_FALSE(reply.has_disagreement()) << reply.disagreement().tensor();
  }
  return replies[0].grad_norm();
}

wire::UpdateReply::Disagreement Trial::UpdateWronglyOn(int rank) {
  wire::UpdateRequest request;
  request.set_version(++version_);
  std::vector requests(layout_.mesh.ranks(), request);
  requests[rank].set_lr(0.5);
  return CallEach(Models::kUpdate, requests)[rank].disagreement();
}

fs::path Trial::ExportWeights() { return Export(/*gradient=*/false); }

fs::path Trial::Export(bool gradient) {
  wire::ExportRequest request;
  request.set_folder((folder_.path() / (gradient ? "gradient" : "weights")).string());
  request.set_gradient(gradient);
  request.set_descriptions(model_.string());
  CallAll(Models::kExport, request, layout_.mesh);
  return request.folder();
}

std::vector<float> Trial::ReferenceLogProbs(const Samples& samples) {
  wire::FrozenConfig config;
  *config.mutable_model() = Source();
  *config.mutable_mesh() =
      ValueOrThrow(CreateMesh(ThisJob(), WideGang(), "reference", layout_.mesh, Use::kForward));
  CallAll(Models::kStartReference, config, layout_.mesh);
  const PlannedBatch batch(samples.sequences(), layout_.mesh, layout_.token_budget);
  wire::LogProbsRequest request;
  request.set_temperature(Samples::Settings().temperature());
  return InSampleOrder(batch, CallEach(Models::kLogProbs, Unshared(batch.Requests(request))));
}

void Trial::StartRollout(const Mesh& mesh, int64_t bucket_bytes) {
  wire::RolloutConfig config;
  *config.mutable_model() = Source();
  *config.mutable_mesh() =
      ValueOrThrow(CreateMesh(ThisJob(), WideGang(), "rollout", mesh, Use::kForward));
  config.set_colocated_role("models");
  rollout_ = mesh;
  if (Partition::OfWeights(mesh) != Partition::OfWeights(layout_.mesh)) {
    // One axis over all ranks gives the group that is needed.
    ThrowIfError(
        CreateMesh(ThisJob(), WideGang(), "sync", {.dp = mesh.ranks()}, Use::kTraining).status());
    wire::WeightSync& sync = *config.mutable_sync();
    sync.set_group("sync.dp");
    *sync.mutable_from() = layout_.mesh.ToMessage();
    *sync.mutable_to() = mesh.ToMessage();
    sync.set_bucket_bytes(bucket_bytes);
  }
  CallAll(Models::kStartRollout, config, mesh);
}

std::vector<wire::Completion> Trial::Generate(const std::vector<Requests>& by_replica) {
  CallAll(Models::kSync, VersionOf(version_), layout_.mesh);
  std::vector<wire::StepRequest> steps(rollout_.ranks());
  for (int rank = 0; rank < rollout_.ranks(); ++rank)
    steps[rank] = StepWith(by_replica.at(rollout_.dp_index(rank)));
  const std::vector<wire::StepReply> replies = CallEach(Models::kStep, steps);
  CallAll(Models::kRelease, wire::Nothing(), rollout_);
  return CompletionsOf(replies);
}

}  // namespace rankherd
