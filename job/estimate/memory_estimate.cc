#include "job/estimate/memory_estimate.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "batch/batch_share.h"
#include "batch/decode_scheduler.h"
#include "batch/work_sizes.h"
#include "common/math.h"
#include "job/estimate/tower_memory.h"
#include "job/gangs.h"
#include "models/layout/weight_layout.h"
#include "sharding/pipeline.h"

namespace rankherd {
namespace {

// The largest micro-batch, as one rank has it.
struct Load {
  double tokens = 0;
  double targets = 0;
  // Of all context ranks.
  double prompt_tokens = 0;
  // The most prompts and responses that it holds, which is when they are short.
  double segments = 0;
};

// The most that one rank generates in a step.
struct SequenceRun {
  int64_t sequences = 0;
  int64_t prompts = 0;
};

// All results are in bytes.
class RoleMemory {
 public:
  RoleMemory(const v1::JobSpec& job, const ModelConfig& config, const Mesh& mesh, int rank,
             SlotKind slot)
      : job_(job),
        mesh_(mesh),
        slot_(slot),
        layout_(config, Partition::OfWeights(mesh), rank),
        size_(ComputesInBf16(job, slot.gpu) ? 2 : 4) {}

  double Weights() const { return size_ * Elements(Partition::OfWeights(mesh_)); }
  double Gradients() const { return 4 * Elements(Partition::OfGradients(mesh_)); }
  // Two moments, and master weights unless those are the weights themselves.
  double Optimizer() const { return Moments() + (size_ == 4 ? 0 : Master()); }

  // With offload, master weights are always apart.
  double OffloadedPolicy() const { return Weights() + Master() + Moments() + GradientStaging(); }
  double Snapshot() const { return 12 * Elements({.divided = true}); }

  double Forward(int64_t token_budget) const {
    const Load load = LoadOf(job_.data().prompts_per_step(), token_budget);
    const double attention = Attention(load, 2 * size_) + 2 * Stream(load.tokens);
    const TowerMemory tower = Tower(load.prompt_tokens);
    return tower.features +
           std::max({std::max(InLayer(load.tokens), attention) + Gathered(LayerBlock()),
                     tower.in_layer, Logits(load) + Stream(load.tokens) + Gathered(0)});
  }

  double Train() const {
    const int64_t prompts =
        job_.grpo().has_mini_batch_prompts()
            ? std::min(job_.grpo().mini_batch_prompts(), job_.data().prompts_per_step())
            : job_.data().prompts_per_step();
    const Load load = LoadOf(prompts, job_.policy().micro_batch_tokens());
    const bool recompute = job_.policy().activation_checkpointing();
    const TowerMemory tower = Tower(load.prompt_tokens);
    const double layers = KeptByLayers(load.tokens, recompute);
    const double fetched = layout_.partition.divided ? 2 * size_ * LayerBlock() : 0;
    const double kept = InFlight(prompts) * (layers + tower.features + tower.kept) +
                        (InFlight(prompts) - 1) * fetched;
    const double open = Partition::OfGradients(mesh_).divided ? 4 : 0;
    const double in_flight = kReductionsInFlight * open * LayerBlock();

    // A GPU adds a weight's gradient up inside the product. A CPU first has the product itself.
    const double head = Logits(load) + Gathered(LayerBlock()) +
                        (open + (slot_.gpu ? 0 : 4 - size_)) * Embedding() + Stream(load.tokens) +
                        12 * load.targets * Hidden();
    // By the time of attention's backward, the MLP has freed what it kept.
    const double backward =
        std::max(InLayer(load.tokens), Attention(load, 16) + FlashBackwardPadding(load) -
                                           2 * size_ * load.tokens * MlpWidth());
    // The unembedding's gradient is still open, or on its way.
    const double layer = (recompute ? KeptByLayer(load.tokens) : 0) + backward + fetched +
                         ((slot_.gpu ? 0 : size_) + open) * LayerBlock() + open * Embedding();
    // The tower works while its micro-batch has nothing in the layers.
    return std::max(kept + std::max({head, layer, tower.in_training - layers}),
                    in_flight + open * Embedding() + Gathered(LayerBlock()));
  }

  double Generate() const {
    const v1::JobSpec::Rollout& rollout = job_.rollout();
    const int64_t prompt = job_.data().max_prompt_tokens();
    const int64_t page = PageTokens(slot_.gpu);
    const double layer_page = page * 2 * KeyWidth() * size_;
    const double budget =
        slot_.bytes * (rollout.has_memory_fraction() ? rollout.memory_fraction()
                                                     : DefaultCacheFraction(slot_.gpu));
    const DecodeScheduler::Limits limits = {
        .pages = static_cast<int64_t>(std::min(budget / (layer_page * Layers()), 0x1p62)),
        .page_tokens = page,
        .rows = kMaxDecodeRows,
        .prefill_tokens = kPrefillTokens,
        .new_tokens = rollout.max_new_tokens()};
    const auto [sequences, prompts] = LongestRun();
    const auto [pages, tight] =
        DecodeScheduler::SizeCache(std::vector(prompts, prompt), sequences, limits);
    const int64_t rows = std::min(sequences, limits.rows);
    // Responses that had to give way are computed again, up to what the cache holds.
    const int64_t resumed =
        tight ? std::max(std::min(limits.prefill_tokens, pages * page), prompt + limits.new_tokens)
              : 0;
    const double prefill = std::max(
        resumed,
        prompt * std::clamp<int64_t>(limits.prefill_tokens / prompt, 1, std::min(prompts, rows)));
    // A GPU has the logits and their softmax, and for top-p two copies of the flat rows. The CPU
    // works in place, but for padding. With tp there are also two copies on the way to one rank.
    const double on_gpu = rollout.top_p() < 1 ? 17 : 8;
    const double sampling = rows * static_cast<double>(layout_.local.vocabulary) *
                            ((slot_.gpu ? on_gpu : 6) + (mesh_.tp > 1 ? 8 : 0));
    // A GPU attends to each page of each row on its own, and in fp32 to a copy.
    const double visits =
        std::min(rows * (limits.PagesFor(prompt) + limits.ResponsePages()), kMaxPageVisits);
    const double copies =
        slot_.gpu ? visits * (8 * QueryWidth() + (size_ == 4 ? layer_page : 0)) : 0;
    const TowerMemory tower = Tower(prefill);
    return (pages + 1) * layer_page * Layers() +
           std::max(std::max({InLayer(prefill), tower.in_layer, copies}) + tower.features +
                        Gathered(LayerBlock()),
                    sampling);
  }

  // A bucket each way. The digests take less.
  double Sync() const { return 2 * std::min(static_cast<double>(kBucketBytes), Weights()); }

 private:
  double Master() const { return 4 * Elements(Partition::OfOptimizer(mesh_)); }
  double Moments() const { return 8 * Elements(Partition::OfOptimizer(mesh_).Trained()); }

  // With offload, each block's gradient leaves a GPU through one pinned buffer.
  double GradientStaging() const {
    const WeightLayout updated(layout_.config, Partition::OfOptimizer(mesh_), layout_.rank);
    int64_t largest = 0;
    for (size_t block = 0; slot_.gpu && block < updated.blocks.size(); ++block)
      largest = std::max(largest, updated.HeldElements(block));
    return 4 * static_cast<double>(largest);
  }

  double Layers() const { return static_cast<double>(layout_.config.layers); }
  double Hidden() const { return static_cast<double>(layout_.config.hidden_size); }
  double QueryWidth() const {
    return static_cast<double>(layout_.local.heads * layout_.config.head_dim);
  }
  double KeyWidth() const {
    return static_cast<double>(layout_.local.kv_heads * layout_.config.head_dim);
  }
  double Block(size_t block) const { return static_cast<double>(layout_.blocks[block].elements); }

  // Of the embedding or the unembedding, if the stage has either.
  double Embedding() const {
    return layout_.stage() == 0 || layout_.is_last_stage() ? Block(layout_.embedding_block) : 0;
  }

  // The largest of the stage's layers and experts.
  double LayerBlock() const {
    double largest = 0;
    for (const size_t block : layout_.path) {
      if (block > layout_.embedding_block && block < layout_.head_block())
        largest = std::max(largest, Block(block));
    }
    return largest;
  }

  // The experts that a rank computes for each token that it has.
  double Visits() const { return static_cast<double>(layout_.config.experts.per_token) / mesh_.tp; }
  bool HasExperts() const { return !layout_.config.experts.layers.empty(); }
  double MlpWidth(bool experts) const {
    return experts ? Visits() * static_cast<double>(layout_.config.experts.intermediate_size)
                   : static_cast<double>(layout_.local.intermediate);
  }
  double MlpWidth() const { return MlpWidth(HasExperts()); }

  double Elements(const Partition& partition) const {
    double elements = 0;
    for (size_t block = 0; block < layout_.blocks.size(); ++block) {
      const bool frozen = layout_.blocks[block].in_tower() && job_.policy().freeze_vision();
      if (layout_.Holds(block) && !(frozen && partition.only_trained))
        elements += Block(block) / (partition.divided ? layout_.blocks[block].replicas : 1);
    }
    return elements;
  }

  // Under ZeRO 3: the embedding or the unembedding, and so many elements beside it.
  double Gathered(double beside) const {
    return layout_.partition.divided ? size_ * (Embedding() + beside) : 0;
  }

  int64_t Samples(int64_t prompts) const {
    return DivideUp(prompts * job_.grpo().samples_per_prompt(), mesh_.dp);
  }

  // Micro-batches, between their forward and their backward.
  double InFlight(int64_t prompts) const {
    return static_cast<double>(std::min<int64_t>(mesh_.pp - layout_.stage(), Samples(prompts)));
  }

  Load LoadOf(int64_t prompts, int64_t token_budget) const {
    const int64_t prompt = job_.data().max_prompt_tokens();
    const int64_t response = job_.rollout().max_new_tokens();
    const int64_t samples = DivideUp(Samples(prompts), MicroBatchesToFill(mesh_.pp));
    const int64_t groups = DivideUp(samples, job_.grpo().samples_per_prompt());
    const int64_t all = groups * prompt + samples * (response - 1);
    const int64_t tokens = std::max(prompt + response - 1, std::min(token_budget, all));
    return {static_cast<double>(TokensOfShare(tokens, mesh_)),
            static_cast<double>(DivideUp(std::min(samples * response, tokens), mesh_.cp)),
            static_cast<double>(std::min(groups, tokens / (prompt + response - 1)) * prompt),
            static_cast<double>(std::min(samples + groups, tokens))};
  }

  SequenceRun LongestRun() const {
    const int64_t prompts = job_.data().prompts_per_step();
    const int64_t group = job_.grpo().samples_per_prompt();
    const int64_t sequences = DivideUp(prompts * group, mesh_.dp);
    // A run may begin so far into a group: anywhere, unless all runs are of one length.
    const int64_t start =
        group - (prompts * group % mesh_.dp == 0 ? std::gcd(sequences, group) : 1);
    return {sequences, std::min(prompts, DivideUp(start + sequences, group))};
  }

  double Stream(double tokens) const {
    return tokens * Hidden() * size_ / (mesh_.sp ? mesh_.tp : 1);
  }

  // What a layer keeps for backward: the inputs of its norms, of attention and of the activation,
  // and attention's output.
  double KeptByLayer(double tokens, bool experts) const {
    const double head_norms = layout_.config.qk_norm ? QueryWidth() + 2 * KeyWidth() : 0;
    // Experts also keep each visit's input and output, and the router its input and its scores.
    const double router = tokens / (mesh_.ep > 1 ? mesh_.tp : 1) * 4 *
                          (Hidden() + static_cast<double>(layout_.config.experts.count));
    return 2 * Stream(tokens) + (experts ? router + tokens * size_ * 2 * Visits() * Hidden() : 0) +
           tokens * size_ *
               (head_norms + 2 * QueryWidth() + 2 * KeyWidth() + 2 * MlpWidth(experts));
  }
  double KeptByLayer(double tokens) const { return KeptByLayer(tokens, HasExperts()); }

  double KeptByLayers(double tokens, bool recompute) const {
    double bytes = 0;
    for (const size_t index : layout_.path) {
      const BlockLayout& block = layout_.blocks[index];
      if (index <= layout_.embedding_block || index == layout_.head_block()) continue;
      if (recompute) {
        bytes += Stream(tokens);
      } else if (block.ends_layer) {
        bytes += KeptByLayer(tokens, block.kind == BlockLayout::Kind::kExperts);
      }
    }
    return bytes;
  }

  // What a layer needs while it runs without a graph. The MLP's is the most.
  double InLayer(double tokens) const {
    const double per_token = static_cast<double>(layout_.config.experts.per_token);
    const double visits = HasExperts() ? 3 * Visits() + (mesh_.ep > 1 ? Visits() : per_token) : 0;
    return 3 * Stream(tokens) + tokens * size_ * ((1 + visits) * Hidden() + 3 * MlpWidth());
  }

  TowerMemory Tower(double prompt_tokens) const {
    if (layout_.stage() > 0) return {};
    return EstimateTower(job_, layout_.config, mesh_, prompt_tokens, size_);
  }

  // It has the keys and values of all context ranks, with so many bytes for each element.
  double Attention(const Load& load, double bytes_each) const {
    return load.tokens * (mesh_.cp * 2 * KeyWidth() * bytes_each + 20 * QueryWidth());
  }

  // FlashAttention's backward sums the queries' gradient in fp32, in a buffer that has 128 extra
  // rows for each segment and heads rounded up to 32 elements.
  double FlashBackwardPadding(const Load& load) const {
    if (!slot_.gpu || size_ == 4) return 0;
    const int64_t row = layout_.local.heads * (RoundUp(layout_.config.head_dim, 32) + 1);
    return 4 * 128 * load.segments * static_cast<double>(row);
  }

  // A chunk of logits in fp32. A CPU also has them in bf16 as they come, and a GPU has their
  // softmax twice over.
  double Logits(const Load& load) const {
    if (!layout_.is_last_stage()) return 0;
    return (slot_.gpu ? 12 : 8 - size_) *
           std::min(load.targets * static_cast<double>(layout_.local.vocabulary),
                    static_cast<double>(kLogitChunkElements));
  }

  const v1::JobSpec& job_;
  const Mesh mesh_;
  const SlotKind slot_;
  const WeightLayout layout_;
  // Of an element that is computed with.
  const double size_;
};

// Offloaded state counts in the phases that fetch it.
void AddRole(const v1::JobSpec& job, const std::string& role, const RoleMemory& memory,
             double policy_weights, GangMemory& gang) {
  const bool syncs = !RolloutSharesWeights(job);
  const double fetched = job.policy().offload() ? policy_weights : 0;
  if (role == "policy") {
    if (job.policy().offload()) {
      gang.host_bytes += memory.OffloadedPolicy();
    } else {
      gang.held = {{"policy weights", memory.Weights()},
                   {"policy gradients", memory.Gradients()},
                   {"policy optimizer", memory.Optimizer()}};
    }
    if (SavesCheckpoints(job)) gang.host_bytes += memory.Snapshot();
    gang.working.push_back(
        {"train", memory.Train() + (fetched > 0 ? fetched + memory.Gradients() : 0)});
    if (!IsColocated(job)) gang.working.push_back({"sync", fetched + kBucketBytes});
  } else if (role == "reference") {
    const double parked = job.reference().offload() ? memory.Weights() : 0;
    if (parked == 0) gang.held.push_back({"reference weights", memory.Weights()});
    gang.host_bytes += parked;
    gang.working.insert(
        gang.working.begin(),
        {"reference", parked + memory.Forward(job.reference().micro_batch_tokens())});
  } else {
    if (syncs) gang.held.push_back({"rollout weights", memory.Weights()});
    gang.working.insert(gang.working.begin(),
                        {"generate", memory.Generate() + (syncs ? 0 : fetched)});
    gang.working.push_back({"sync", syncs ? memory.Sync() + (IsColocated(job) ? fetched : 0) : 0});
  }
}

}  // namespace

double GangMemory::held_bytes() const {
  double bytes = 0;
  for (const MemoryPart& part : held) bytes += part.bytes;
  return bytes;
}

double GangMemory::peak_bytes() const {
  return held_bytes() + std::ranges::max(working, {}, &MemoryPart::bytes).bytes;
}

std::vector<GangMemory> EstimateMemory(const v1::JobSpec& job, const ModelConfig& config,
                                       SlotKind slot) {
  const std::vector<RolePlan> roles = ModelRoles(job);
  std::vector<GangMemory> gangs;
  for (const GangPlan& plan : PlanGangs(job)) {
    std::vector<RolePlan> own = roles;
    std::erase_if(
        own, [&](const RolePlan& role) { return std::ranges::count(plan.roles, role.name) == 0; });
    // Ranks differ only where some role begins a stage.
    std::vector<GangMemory> by_stage;
    for (int rank = 0; rank < plan.size; ++rank) {
      if (std::ranges::none_of(
              own, [&](const RolePlan& role) { return rank % role.mesh.stage_ranks() == 0; }))
        continue;
      const Mesh policy = PolicyMesh(job);
      const double policy_weights =
          RoleMemory(job, config, policy, rank % policy.ranks(), slot).Weights();
      GangMemory& gang = by_stage.emplace_back();
      gang.fullest_rank = rank;
      for (const auto& [role, mesh] : own)
        AddRole(job, role, RoleMemory(job, config, mesh, rank, slot), policy_weights, gang);
    }
    gangs.push_back(std::ranges::max(by_stage, {}, &GangMemory::peak_bytes));
    if (by_stage.size() == 1) gangs.back().fullest_rank.reset();
  }
  return gangs;
}

}  // namespace rankherd
