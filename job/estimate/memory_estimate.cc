#include "job/estimate/memory_estimate.h"

#include <algorithm>
#include <cmath>

#include "batch/batch_share.h"
#include "batch/work_sizes.h"
#include "common/math.h"
#include "job/estimate/tower_memory.h"
#include "job/gangs.h"
#include "models/cache_plan.h"
#include "models/layout/weight_layout.h"
#include "sharding/pipeline.h"

namespace rankherd {
namespace {

// MicroBatchSize describes one rank's share of the largest micro-batch.
struct MicroBatchSize {
  double tokens = 0;
  double targets = 0;
  // The number of prompt tokens, summed over all context-parallel ranks.
  double prompt_tokens = 0;
  // The maximum number of prompts and responses in the micro-batch, reached when they are short.
  double segments = 0;
  // The numbers of prompts and responses if they all have their full lengths.
  double prompts = 0;
  double responses = 0;
};

// LayersMemory sums up a rank's layers, in bytes. Apart from `kept`, each figure is that of the
// layer that needs the most.
struct LayersMemory {
  // What all layers save for the backward pass.
  double kept = 0;
  // What a block that is recomputed saves, together with the temporaries of its backward pass.
  double recomputed = 0;
  // The temporaries of a forward pass in training, of a backward pass, and of a prefill.
  double forward = 0;
  double backward = 0;
  double prefill = 0;
};

// RolloutShare is the most sequences and distinct prompts that one rank generates for at a time.
struct RolloutShare {
  int64_t sequences = 0;
  int64_t prompts = 0;
};

int64_t MostTokensOfGroup(const v1::JobSpec& job) {
  return job.data().max_prompt_tokens() +
         int64_t{job.grpo().samples_per_prompt()} * (job.rollout().max_new_tokens() - 1);
}

// RoleMemory estimates the memory of one role on one rank. Its public methods return bytes.
class RoleMemory {
 public:
  RoleMemory(const v1::JobSpec& job, const ModelConfig& config, const RoleSpec& role, int rank,
             SlotKind slot)
      : job_(job),
        mesh_(role.mesh),
        token_budget_(role.micro_batch_tokens > 0
                          ? role.micro_batch_tokens
                          : AutomaticTokenBudget(slot.gpu, MostTokensOfGroup(job))),
        slot_(slot),
        layout_(config, Partition::OfWeights(mesh_), rank),
        element_bytes_(ComputesInBf16(job, slot.gpu) ? 2 : 4),
        cache_(config, mesh_.tp, PageTokens(slot.gpu), static_cast<int64_t>(element_bytes_),
               job.policy().routing_replay()) {}

  double Weights() const { return element_bytes_ * Elements(Partition::OfWeights(mesh_)); }
  double Gradients() const { return 4 * Elements(Partition::OfGradients(mesh_)); }
  // The optimizer holds AdamW's two moments, and fp32 master weights unless the model already
  // computes in fp32.
  double Optimizer() const { return Moments() + (element_bytes_ == 4 ? 0 : Master()); }

  // An offloaded model keeps separate master weights on the host, even if it computes in fp32.
  double Offloaded() const { return Weights() + Master() + Moments() + GradientStaging(); }
  double Snapshot() const { return 12 * Elements({.divided = true, .only_trained = true}); }

  double Forward() const {
    const MicroBatchSize batch = LargestMicroBatch(job_.data().prompts_per_step());
    const TowerMemory tower = Tower(batch.prompt_tokens);
    return tower.features +
           std::max({Layers(batch).forward + Gathered(LayerBlock()), tower.in_layer,
                     Logits(batch) + HiddenStates(batch.tokens) + Gathered(0)});
  }

  double Train() const {
    const int64_t prompts =
        job_.grpo().has_mini_batch_prompts()
            ? std::min(job_.grpo().mini_batch_prompts(), job_.data().prompts_per_step())
            : job_.data().prompts_per_step();
    const MicroBatchSize batch = LargestMicroBatch(prompts);
    const bool recompute = job_.policy().activation_checkpointing();
    const TowerMemory tower = Tower(batch.prompt_tokens);
    const LayersMemory own = Layers(batch);
    const double layers = recompute ? KeptInputs(batch.tokens) : own.kept;
    const double fetched = layout_.partition.divided ? 2 * element_bytes_ * LayerBlock() : 0;
    const double kept = InFlight(prompts) * (layers + tower.features + tower.kept) +
                        (InFlight(prompts) - 1) * fetched;
    // With LoRA, the layers' and the LM head's own weights have no gradients.
    const double trained = layout_.config.lora ? 0 : 1;
    const double open = Partition::OfGradients(mesh_).divided ? 4 * trained : 0;
    const double in_flight = kReductionsInFlight * open * LayerBlock();

    // A GPU accumulates a weight's gradient inside the matmul. A CPU and the experts' grouped
    // GEMM first store the matmul's result in a temporary.
    const double head = Logits(batch) + Gathered(LayerBlock()) +
                        (open + (slot_.gpu || layout_.config.head != Head::kLanguage
                                     ? 0
                                     : trained * (4 - element_bytes_))) *
                            Embedding() +
                        HiddenStates(batch.tokens) + 12 * batch.targets * Hidden();
    // During a layer's backward pass, the LM head's unsharded gradient may still be accumulating or
    // being reduced.
    const double layer =
        (recompute ? own.recomputed : own.backward) + fetched +
        ((slot_.gpu && layout_.config.experts() == nullptr ? 0 : trained * element_bytes_) + open) *
            LayerBlock() +
        open * Embedding();
    // The vision tower runs while its micro-batch has no saved activations in the decoder's layers.
    return std::max(kept + std::max({head, layer, tower.in_training - layers}),
                    in_flight + open * Embedding() + Gathered(LayerBlock()));
  }

  double KvCache() const {
    const CacheLimits limits = Limits();
    const auto [sequences, prompts] = LargestRolloutShare();
    const int64_t prompt = job_.data().max_prompt_tokens();
    CacheSize wanted =
        limits.SizeOfPrompt(prompt) * prompts +
        limits.SizeOfResponse(job_.rollout().max_new_tokens()) * std::min(sequences, limits.rows);
    // A prefill holds the window pages of all of its tokens.
    wanted.window_pages = std::max(
        wanted.window_pages, limits.PagesFor(std::min(prompts * prompt, limits.prefill_tokens)));
    // The cache also keeps the earlier turns of all episodes, whose first prompts may differ.
    if (job_.has_episode()) {
      const int64_t turns = job_.episode().max_turns();
      const int64_t pages = limits.PagesFor(LongestSequence(job_)) + turns;
      wanted = wanted + CacheSize{pages, pages, turns} * sequences;
    }
    return cache_.BytesOf(limits.Within(wanted));
  }

  double Generate() const {
    const v1::JobSpec::Rollout& rollout = job_.rollout();
    const CacheLimits limits = Limits();
    const int64_t prompt = job_.data().max_prompt_tokens();
    const auto [sequences, prompts] = LargestRolloutShare();
    const int64_t rows = std::min(sequences, limits.rows);
    // A prefill also recomputes responses after a preemption, and after new weights have arrived.
    const int64_t all = prompts * prompt + rows * (rollout.max_new_tokens() - 1);
    const int64_t room = limits.pages * limits.page_tokens;
    const int64_t tokens =
        IsAsynchronous(job_) || all > room ? std::min(all, room) : prompts * prompt;
    const double prefill = std::min(tokens, limits.prefill_tokens);
    const double chunks = std::ceil(prefill / static_cast<double>(prompt));
    const double layer = Layers({.tokens = prefill, .prompts = chunks}).prefill;
    // A prompt that takes several chunks has its earlier chunks copied out of the cache.
    const double context = tokens > limits.prefill_tokens
                               ? LayerPage() * static_cast<double>(limits.PagesFor(prompt))
                               : 0;
    // Paged attention on a GPU treats each page of each sequence as a separate problem. In fp32 it
    // also copies the pages.
    const double visits = std::min(
        rows *
            (limits.SizeOfPrompt(prompt) + limits.SizeOfResponse(rollout.max_new_tokens())).pages,
        kMaxPageVisits);
    const double copies =
        slot_.gpu ? visits * (8 * QueryWidth() + (element_bytes_ == 4 ? LayerPage() : 0)) : 0;
    const TowerMemory tower = Tower(prefill);
    return KvCache() + std::max(std::max({layer + context, tower.in_layer, copies}) +
                                    tower.features + Gathered(LayerBlock()),
                                Sampling());
  }

  // Sampling works in place, except that a CPU copies the logits to drop the vocabulary's padding.
  // With tensor parallelism, gathering the logits onto one rank takes two more copies.
  double Sampling() const {
    const int64_t rows = std::min<int64_t>(LargestRolloutShare().sequences, kMaxDecodeRows);
    return static_cast<double>(rows * layout_.local_vocabulary) *
           ((slot_.gpu ? 4 : 6) + (mesh_.tp > 1 ? 8 : 0));
  }

  // CUDA graphs keep the memory of their largest step, which is sampling.
  double Graphs() const {
    return slot_.gpu && job_.rollout().cuda_graphs() && !layout_.partition.divided ? Sampling() : 0;
  }

  // Weight sync holds one bucket to send and one to receive. Its checksums need less than that.
  double Sync() const {
    return 2 * std::min(static_cast<double>(kBucketBytes),
                        element_bytes_ * Elements(Partition::OfWeights(mesh_).Trained()));
  }

 private:
  double Master() const { return 4 * Elements(Partition::OfOptimizer(mesh_)); }
  double Moments() const { return 8 * Elements(Partition::OfOptimizer(mesh_)); }

  // With offload, each block's gradient leaves a GPU through one pinned buffer.
  double GradientStaging() const {
    const WeightLayout updated(layout_.config, Partition::OfOptimizer(mesh_), layout_.rank);
    int64_t largest = 0;
    for (size_t block = 0; slot_.gpu && block < updated.blocks.size(); ++block)
      largest = std::max(largest, updated.HeldElements(block));
    return 4 * static_cast<double>(largest);
  }

  bool HasLogits() const {
    return layout_.is_last_stage() && layout_.config.head == Head::kLanguage;
  }
  double Hidden() const { return static_cast<double>(layout_.config.hidden_size); }
  // Returns the spec of the model's attention. It has no heads if no layer has attention.
  AttentionSpec Attention() const {
    for (const LayerSpec& layer : layout_.config.layers) {
      if (const auto* spec = std::get_if<AttentionSpec>(&layer.mixer)) return *spec;
    }
    return {};
  }
  double QueryWidth() const {
    return static_cast<double>(Attention().LocalHeads(mesh_.tp) * Attention().head_dim);
  }
  double Block(size_t block) const { return static_cast<double>(layout_.blocks[block].elements); }

  // Returns the number of elements in the embedding or the LM head, or 0 if this pipeline stage has
  // neither.
  double Embedding() const {
    return layout_.stage() == 0 || HasLogits() ? Block(layout_.embedding_block) : 0;
  }

  // Returns the number of elements in this stage's largest layer block or experts block.
  double LayerBlock() const {
    double largest = 0;
    for (const size_t block : layout_.path) {
      if (block > layout_.embedding_block && block < layout_.head_block())
        largest = std::max(largest, Block(block));
    }
    return largest;
  }

  double Elements(const Partition& partition) const {
    double elements = 0;
    for (size_t block = 0; block < layout_.blocks.size(); ++block) {
      const BlockLayout& own = layout_.blocks[block];
      const bool is_divided = partition.divided && !(partition.whole_adapters && own.is_adapter);
      if (layout_.Holds(block) && !(own.frozen && partition.only_trained))
        elements += Block(block) / (is_divided ? own.replicas : 1);
    }
    return elements;
  }

  // Returns the bytes that ZeRO-3 has all-gathered at once: the embedding or the LM head, and
  // `beside` more elements. Returns 0 if the weights are not sharded.
  double Gathered(double beside) const {
    return layout_.partition.divided ? element_bytes_ * (Embedding() + beside) : 0;
  }

  int64_t Samples(int64_t prompts) const {
    return DivideUp(prompts * job_.grpo().samples_per_prompt(), mesh_.dp);
  }

  // Returns the most micro-batches that 1F1B has between their forward and backward passes.
  double InFlight(int64_t prompts) const {
    return static_cast<double>(std::min<int64_t>(mesh_.pp - layout_.stage(), Samples(prompts)));
  }

  MicroBatchSize LargestMicroBatch(int64_t prompts) const {
    const int64_t prompt = job_.data().max_prompt_tokens();
    const int64_t response = job_.rollout().max_new_tokens();
    const int64_t samples = DivideUp(Samples(prompts), MicroBatchesToFill(mesh_.pp));
    const int64_t groups = DivideUp(samples, job_.grpo().samples_per_prompt());
    const int64_t all = groups * prompt + samples * (response - 1);
    const int64_t tokens = std::max(prompt + response - 1, std::min(token_budget_, all));
    const int64_t prompts_in_it = std::min(groups, tokens / (prompt + response - 1));
    const int64_t whole_groups = std::min(groups, DivideUp(tokens, MostTokensOfGroup(job_)));
    const int64_t responses = (tokens - whole_groups * prompt) / std::max<int64_t>(1, response - 1);
    return {static_cast<double>(TokensOfShare(tokens, mesh_)),
            static_cast<double>(DivideUp(std::min(samples * response, tokens), mesh_.cp)),
            static_cast<double>(prompts_in_it * prompt),
            static_cast<double>(std::min(samples + groups, tokens)),
            static_cast<double>(whole_groups),
            static_cast<double>(std::clamp<int64_t>(responses, 1, samples))};
  }

  RolloutShare LargestRolloutShare() const {
    const int64_t group = job_.grpo().samples_per_prompt();
    const int64_t prompts =
        job_.data().prompts_per_step() * (int64_t{job_.rollout().max_staleness()} + 1);
    const int64_t parts = IsAsynchronous(job_) ? 1 : PartsOfLastGroups(prompts, group, mesh_.dp);
    const int64_t rest = prompts % mesh_.dp == 0 ? 0 : DivideUp(group, parts);
    // If lengths are uneven, each row of a batch may be the last sample of a different prompt.
    return {prompts / mesh_.dp * group + rest,
            std::min<int64_t>(DivideUp(prompts, mesh_.dp), kMaxDecodeRows)};
  }

  // Returns the bytes of one page of one layer's keys and values.
  double LayerPage() const {
    const int64_t keys = Attention().LocalKvHeads(mesh_.tp) * Attention().head_dim;
    return static_cast<double>(PageTokens(slot_.gpu) * 2 * keys) * element_bytes_;
  }

  CacheLimits Limits() const {
    const v1::JobSpec::Rollout& rollout = job_.rollout();
    const double fraction =
        rollout.has_memory_fraction() ? rollout.memory_fraction() : DefaultCacheFraction(slot_.gpu);
    return cache_.LimitsFor(slot_.bytes * fraction, LongestSequence(job_), kPrefillTokens);
  }

  double HiddenStates(double tokens) const {
    return tokens * Hidden() * element_bytes_ / (mesh_.sp ? mesh_.tp : 1);
  }

  LayersMemory Layers(const MicroBatchSize& batch) const {
    const LayerWork work = {.mesh = mesh_,
                            .on_gpu = slot_.gpu,
                            .element_bytes = element_bytes_,
                            .hidden = Hidden(),
                            .tokens = batch.tokens,
                            .segments = batch.segments,
                            .prompts = batch.prompts,
                            .responses = batch.responses,
                            .prompt_length = static_cast<double>(job_.data().max_prompt_tokens()),
                            .response_length = job_.rollout().max_new_tokens() - 1.0};
    const auto memory_of = [&](const auto& spec) { return MemoryOf(spec, work); };
    const double hidden = HiddenStates(batch.tokens);
    LayersMemory all;
    for (const size_t index : layout_.path) {
      if (!layout_.blocks[index].ends_layer) continue;
      const LayerSpec& layer = layout_.config.layers[layout_.blocks[index].index];
      const SublayerMemory mixer = std::visit(memory_of, layer.mixer);
      const SublayerMemory mlp = std::visit(memory_of, layer.mlp);
      // Each sublayer saves its input, and a norm after it saves its output.
      const double mixer_kept = (layer.norms.after_mixer.empty() ? 1 : 2) * hidden + mixer.kept;
      const double mlp_kept = (layer.norms.after_mlp.empty() ? 1 : 2) * hidden + mlp.kept;
      all.kept += mixer_kept + mlp_kept;
      all.forward = std::max({all.forward, 2 * hidden + mixer.forward, 3 * hidden + mlp.forward});
      all.prefill = std::max({all.prefill, 2 * hidden + mixer.prefill, 3 * hidden + mlp.prefill});
      // When the mixer's backward pass runs, the MLP has already freed its saved activations.
      const double mlp_backward = 3 * hidden + mlp.backward;
      all.backward = std::max({all.backward, mixer.backward - mlp.kept, mlp_backward});
      // Experts have a block of their own, which is recomputed without the mixer.
      const double beside_mlp = std::holds_alternative<MlpSpec>(layer.mlp) ? mixer_kept : 0;
      all.recomputed = std::max({all.recomputed, mixer_kept + mlp_kept - mlp.kept + mixer.backward,
                                 beside_mlp + mlp_kept + mlp_backward});
    }
    return all;
  }

  // With activation checkpointing, each block of a layer saves only its input.
  double KeptInputs(double tokens) const {
    const auto is_of_layer = [&](size_t block) {
      return block > layout_.embedding_block && block != layout_.head_block();
    };
    return static_cast<double>(std::ranges::count_if(layout_.path, is_of_layer)) *
           HiddenStates(tokens);
  }

  TowerMemory Tower(double prompt_tokens) const {
    if (layout_.stage() > 0) return {};
    return EstimateTower(job_, layout_.config, mesh_, prompt_tokens, element_bytes_);
  }

  // Returns the bytes for one chunk of fp32 logits. In bf16, there is also the matmul's output or
  // the logits' gradient.
  double Logits(const MicroBatchSize& batch) const {
    if (!HasLogits()) return 0;
    return (8 - element_bytes_) *
           std::min(batch.targets * static_cast<double>(layout_.local_vocabulary),
                    static_cast<double>(LogitChunkElements(slot_.gpu)));
  }

  const v1::JobSpec& job_;
  const Mesh mesh_;
  const int64_t token_budget_;
  const SlotKind slot_;
  const WeightLayout layout_;
  // The size in bytes of an element of the compute dtype: 2 for bf16, or 4 for fp32.
  const double element_bytes_;
  const CachePlan cache_;
};

// What the roles of a gang have on the device during the phases of other roles, if they are
// offloaded. Offloaded state counts as device memory only in the phases that load it.
struct Fetched {
  double policy_weights = 0;
  // PPO applies no gradient before it has both.
  double critic_gradients = 0;
};

void AddTrained(const v1::JobSpec& job, const RoleSpec& role, const RoleMemory& memory,
                const Fetched& fetched, GangMemory& gang) {
  if (role.offload) {
    gang.host_bytes += memory.Offloaded();
  } else {
    gang.held.push_back({role.name + " weights", memory.Weights(), role.key});
    gang.held.push_back({role.name + " gradients", memory.Gradients(), role.key});
    gang.held.push_back({role.name + " optimizer", memory.Optimizer(), role.key});
  }
  gang.shard_bytes += memory.Snapshot();
  if (SavesCheckpoints(job)) gang.host_bytes += memory.Snapshot();
  const double train = memory.Train() + (role.offload ? memory.Weights() + memory.Gradients() : 0);
  if (role.kind == RoleSpec::Kind::kCritic)
    return gang.working.push_back({role.name, train, role.key});
  if (HasKlTerm(job) && !HasReference(job))
    gang.working.push_back({"reference", fetched.policy_weights + memory.Forward(), role.key});
  gang.working.push_back({"train", train + fetched.critic_gradients, role.key});
  if (!IsColocated(job))
    gang.working.push_back({"sync", fetched.policy_weights + kBucketBytes, role.key});
}

void AddFrozen(const RoleSpec& role, const RoleMemory& memory, GangMemory& gang) {
  const double offloaded = role.offload ? memory.Weights() : 0;
  if (!role.offload) gang.held.push_back({role.name + " weights", memory.Weights(), role.key});
  gang.host_bytes += offloaded;
  gang.working.insert(gang.working.begin(), {role.name, offloaded + memory.Forward(), role.key});
}

void AddRollout(const v1::JobSpec& job, const RoleMemory& memory, const Fetched& fetched,
                GangMemory& gang) {
  const bool syncs = !RolloutSharesWeights(job);
  if (syncs) gang.held.push_back({"rollout weights", memory.Weights(), "rollout"});
  if (memory.Graphs() > 0) gang.held.push_back({"CUDA graphs", memory.Graphs(), "rollout"});
  gang.working.insert(
      gang.working.begin(),
      {"generate", memory.Generate() + (syncs ? 0 : fetched.policy_weights), "rollout"});
  // With asynchronous training, new weights arrive while the KV cache is in use.
  const double beside = IsAsynchronous(job) ? memory.KvCache() : fetched.policy_weights;
  gang.working.push_back({"sync", syncs ? memory.Sync() + beside : 0, "rollout"});
}

GangMemory MemoryOfRank(const v1::JobSpec& job, const std::vector<RoleSpec>& roles,
                        const RoleConfigs& configs, int rank, SlotKind slot) {
  const auto memory_of = [&](const RoleSpec& role) {
    return RoleMemory(job, configs.at(role.name), role, rank, slot);
  };
  Fetched fetched;
  for (const RoleSpec& role : roles) {
    if (!role.offload) continue;
    if (role.kind == RoleSpec::Kind::kPolicy) fetched.policy_weights = memory_of(role).Weights();
    if (role.kind == RoleSpec::Kind::kCritic)
      fetched.critic_gradients = memory_of(role).Gradients();
  }
  GangMemory gang;
  gang.fullest_rank = rank;
  for (const RoleSpec& role : roles) {
    if (role.is_trained()) {
      AddTrained(job, role, memory_of(role), fetched, gang);
    } else if (role.kind == RoleSpec::Kind::kRollout) {
      AddRollout(job, memory_of(role), fetched, gang);
    } else {
      AddFrozen(role, memory_of(role), gang);
    }
  }
  return gang;
}

// In supervised fine-tuning, a row is one sample, and nearly all of its tokens may be targets.
v1::JobSpec WithRowsAsSamples(v1::JobSpec job) {
  if (!IsSupervised(job)) return job;
  job.mutable_grpo()->set_samples_per_prompt(1);
  job.mutable_grpo()->clear_mini_batch_prompts();
  job.mutable_rollout()->set_max_new_tokens(job.data().max_prompt_tokens());
  job.mutable_data()->set_max_prompt_tokens(1);
  return job;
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

std::vector<GangMemory> EstimateMemory(const v1::JobSpec& spec, const RoleConfigs& configs,
                                       SlotKind slot) {
  const v1::JobSpec job = WithRowsAsSamples(spec);
  const std::vector<RoleSpec> roles = ModelRoles(job);
  std::vector<GangMemory> gangs;
  for (const GangPlan& plan : PlanGangs(job)) {
    std::vector<RoleSpec> own = roles;
    std::erase_if(
        own, [&](const RoleSpec& role) { return std::ranges::count(plan.roles, role.name) == 0; });
    // Memory changes only at a rank where some role's pipeline stage begins, so only those ranks
    // are estimated.
    std::vector<GangMemory> by_stage;
    for (int rank = 0; rank < plan.size; ++rank) {
      if (std::ranges::none_of(
              own, [&](const RoleSpec& role) { return rank % role.mesh.stage_ranks() == 0; }))
        continue;
      by_stage.push_back(MemoryOfRank(job, own, configs, rank, slot));
    }
    gangs.push_back(std::ranges::max(by_stage, {}, &GangMemory::peak_bytes));
    if (by_stage.size() == 1) gangs.back().fullest_rank.reset();
  }
  return gangs;
}

}  // namespace rankherd
