#include "job/estimate/role_memory.h"

#include <algorithm>
#include <cmath>

#include "batch/batch_share.h"
#include "batch/work_sizes.h"
#include "common/math.h"
#include "job/gangs.h"
#include "sharding/pipeline.h"

namespace rankherd {
namespace {

int64_t MostTokensOfGroup(const v1::JobSpec& job) {
  return job.data().max_prompt_tokens() +
         int64_t{job.grpo().samples_per_prompt()} * (job.rollout().max_new_tokens() - 1);
}

}  // namespace

// MicroBatchSize describes one rank's share of the largest micro-batch.
struct RoleMemory::MicroBatchSize {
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
struct RoleMemory::LayersMemory {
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
struct RoleMemory::RolloutShare {
  int64_t sequences = 0;
  int64_t prompts = 0;
};

RoleMemory::RoleMemory(const v1::JobSpec& job, const ModelConfig& config, const RoleSpec& role,
                       int rank, SlotKind slot)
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

double RoleMemory::Weights() const {
  return element_bytes_ * Elements(Partition::OfWeights(mesh_));
}

double RoleMemory::Gradients() const { return 4 * Elements(Partition::OfGradients(mesh_)); }

// The optimizer holds AdamW's two moments, and fp32 master weights unless the model already
// computes in fp32.
double RoleMemory::Optimizer() const { return Moments() + (element_bytes_ == 4 ? 0 : Master()); }

// An offloaded model keeps separate master weights on the host, even if it computes in fp32.
double RoleMemory::Offloaded() const {
  return Weights() + Master() + Moments() + GradientStaging();
}

double RoleMemory::Snapshot() const {
  return 12 * Elements({.divided = true, .only_trained = true});
}

double RoleMemory::Forward() const {
  const MicroBatchSize batch = LargestMicroBatch(job_.data().prompts_per_step());
  const TowerMemory tower = Tower(batch.prompt_tokens);
  return tower.features + std::max({Layers(batch).forward + Gathered(LayerBlock()), tower.in_layer,
                                    Logits(batch) + HiddenStates(batch.tokens) + Gathered(0)});
}

double RoleMemory::Train() const {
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
  const double head =
      Logits(batch) + Gathered(LayerBlock()) +
      (open +
       (slot_.gpu || layout_.config.head != Head::kLanguage ? 0 : trained * (4 - element_bytes_))) *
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

double RoleMemory::KvCache() const {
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

double RoleMemory::Generate() const {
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
      rows * (limits.SizeOfPrompt(prompt) + limits.SizeOfResponse(rollout.max_new_tokens())).pages,
      kMaxPageVisits);
  const double copies =
      slot_.gpu ? visits * (8 * QueryWidth() + (element_bytes_ == 4 ? LayerPage() : 0)) : 0;
  const TowerMemory tower = Tower(prefill);
  return KvCache() + std::max(std::max({layer + context, tower.in_layer, copies}) + tower.features +
                                  Gathered(LayerBlock()),
                              Sampling());
}

// Sampling works in place, except that a CPU copies the logits to drop the vocabulary's padding.
// With tensor parallelism, gathering the logits onto one rank takes two more copies.
double RoleMemory::Sampling() const {
  const int64_t rows = std::min<int64_t>(LargestRolloutShare().sequences, kMaxDecodeRows);
  return static_cast<double>(rows * layout_.local_vocabulary) *
         ((slot_.gpu ? 4 : 6) + (mesh_.tp > 1 ? 8 : 0));
}

// CUDA graphs keep the memory of their largest step, which is sampling.
double RoleMemory::Graphs() const {
  return slot_.gpu && job_.rollout().cuda_graphs() && !layout_.partition.divided ? Sampling() : 0;
}

// Weight sync holds one bucket to send and one to receive. Its checksums need less than that.
double RoleMemory::Sync() const {
  return 2 * std::min(static_cast<double>(kBucketBytes),
                      element_bytes_ * Elements(Partition::OfWeights(mesh_).Trained()));
}

double RoleMemory::Master() const { return 4 * Elements(Partition::OfOptimizer(mesh_)); }

double RoleMemory::Moments() const { return 8 * Elements(Partition::OfOptimizer(mesh_)); }

// With offload, each block's gradient leaves a GPU through one pinned buffer.
double RoleMemory::GradientStaging() const {
  const WeightLayout updated(layout_.config, Partition::OfOptimizer(mesh_), layout_.rank);
  int64_t largest = 0;
  for (size_t block = 0; slot_.gpu && block < updated.blocks.size(); ++block)
    largest = std::max(largest, updated.HeldElements(block));
  return 4 * static_cast<double>(largest);
}

bool RoleMemory::HasLogits() const {
  return layout_.is_last_stage() && layout_.config.head == Head::kLanguage;
}

double RoleMemory::Hidden() const { return static_cast<double>(layout_.config.hidden_size); }

AttentionSpec RoleMemory::Attention() const {
  for (const LayerSpec& layer : layout_.config.layers) {
    if (const auto* spec = std::get_if<AttentionSpec>(&layer.mixer)) return *spec;
  }
  return {};
}

double RoleMemory::QueryWidth() const {
  return static_cast<double>(Attention().LocalHeads(mesh_.tp) * Attention().head_dim);
}

double RoleMemory::Block(size_t block) const {
  return static_cast<double>(layout_.blocks[block].elements);
}

double RoleMemory::Embedding() const {
  return layout_.stage() == 0 || HasLogits() ? Block(layout_.embedding_block) : 0;
}

double RoleMemory::LayerBlock() const {
  double largest = 0;
  for (const size_t block : layout_.path) {
    if (block > layout_.embedding_block && block < layout_.head_block())
      largest = std::max(largest, Block(block));
  }
  return largest;
}

double RoleMemory::Elements(const Partition& partition) const {
  double elements = 0;
  for (size_t block = 0; block < layout_.blocks.size(); ++block) {
    const BlockLayout& own = layout_.blocks[block];
    const bool is_divided = partition.divided && !(partition.whole_adapters && own.is_adapter);
    if (layout_.Holds(block) && !(own.frozen && partition.only_trained))
      elements += Block(block) / (is_divided ? own.replicas : 1);
  }
  return elements;
}

double RoleMemory::Gathered(double beside) const {
  return layout_.partition.divided ? element_bytes_ * (Embedding() + beside) : 0;
}

int64_t RoleMemory::Samples(int64_t prompts) const {
  return DivideUp(prompts * job_.grpo().samples_per_prompt(), mesh_.dp);
}

double RoleMemory::InFlight(int64_t prompts) const {
  return static_cast<double>(std::min<int64_t>(mesh_.pp - layout_.stage(), Samples(prompts)));
}

RoleMemory::MicroBatchSize RoleMemory::LargestMicroBatch(int64_t prompts) const {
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

RoleMemory::RolloutShare RoleMemory::LargestRolloutShare() const {
  const int64_t group = job_.grpo().samples_per_prompt();
  const int64_t prompts =
      job_.data().prompts_per_step() * (int64_t{job_.rollout().max_staleness()} + 1);
  const int64_t parts = IsAsynchronous(job_) ? 1 : PartsOfLastGroups(prompts, group, mesh_.dp);
  const int64_t rest = prompts % mesh_.dp == 0 ? 0 : DivideUp(group, parts);
  // If lengths are uneven, each row of a batch may be the last sample of a different prompt.
  return {prompts / mesh_.dp * group + rest,
          std::min<int64_t>(DivideUp(prompts, mesh_.dp), kMaxDecodeRows)};
}

double RoleMemory::LayerPage() const {
  const int64_t keys = Attention().LocalKvHeads(mesh_.tp) * Attention().head_dim;
  return static_cast<double>(PageTokens(slot_.gpu) * 2 * keys) * element_bytes_;
}

CacheLimits RoleMemory::Limits() const {
  const v1::JobSpec::Rollout& rollout = job_.rollout();
  const double fraction =
      rollout.has_memory_fraction() ? rollout.memory_fraction() : DefaultCacheFraction(slot_.gpu);
  return cache_.LimitsFor(slot_.bytes * fraction, LongestSequence(job_), kPrefillTokens);
}

double RoleMemory::HiddenStates(double tokens) const {
  return tokens * Hidden() * element_bytes_ / (mesh_.sp ? mesh_.tp : 1);
}

RoleMemory::LayersMemory RoleMemory::Layers(const MicroBatchSize& batch) const {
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
double RoleMemory::KeptInputs(double tokens) const {
  const auto is_of_layer = [&](size_t block) {
    return block > layout_.embedding_block && block != layout_.head_block();
  };
  return static_cast<double>(std::ranges::count_if(layout_.path, is_of_layer)) *
         HiddenStates(tokens);
}

TowerMemory RoleMemory::Tower(double prompt_tokens) const {
  if (layout_.stage() > 0) return {};
  return EstimateTower(job_, layout_.config, mesh_, prompt_tokens, element_bytes_);
}

double RoleMemory::Logits(const MicroBatchSize& batch) const {
  if (!HasLogits()) return 0;
  return (8 - element_bytes_) *
         std::min(batch.targets * static_cast<double>(layout_.local_vocabulary),
                  static_cast<double>(LogitChunkElements(slot_.gpu)));
}

}  // namespace rankherd
