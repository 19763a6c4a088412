#include "training/roles/generation_service.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "batch/work_sizes.h"
#include "job/gangs.h"

namespace rankherd {

Completion CompletionOf(const wire::Completion& drawn, int prompt) {
  Completion completion = {.prompt = prompt,
                           .number = drawn.sample(),
                           .weight_version = drawn.versions(0).version(),
                           .tokens = {drawn.tokens().begin(), drawn.tokens().end()},
                           .logprobs = {drawn.logprobs().begin(), drawn.logprobs().end()},
                           .stopped = drawn.stopped(),
                           .stop_string = drawn.stop_string(),
                           .cached_tokens = drawn.cached_tokens()};
  for (const wire::Completion::VersionSpan& span : drawn.versions())
    completion.versions.push_back({span.version(), span.tokens()});
  return completion;
}

GenerationService::GenerationService(ActorGroup<builtin::Rollout> actors, const v1::JobSpec& spec,
                                     bool on_gpu)
    : actors_(std::move(actors)),
      replicas_(RolloutMesh(spec).dp),
      is_colocated_(IsColocated(spec)),
      clock_(
          actors_, RolloutMesh(spec), on_gpu,
          {.completed = std::bind_front(&GenerationService::Complete, this),
           .grown = std::bind_front(&GenerationService::Grow, this),
           .failed = [this](int64_t part,
                            const absl::Status& status) { End(parts_.at(part).group, status); },
           .failed_unseen = [this](const absl::Status& status) { unseen_failure_.Update(status); },
           .measured =
               [this](const wire::MemoryUse& use) {
                 peak_bytes_ = std::max(peak_bytes_.load(), use.peak_bytes());
               },
           .post = [tasks = tasks_](std::function<void()> task) { tasks->Push(std::move(task)); }}),
      thread_(&GenerationService::Serve, this) {}

GenerationService::~GenerationService() { tasks_->Close(); }

std::vector<Future<std::vector<Completion>>> GenerationService::Submit(Batch batch) {
  if (batch.recalled.size() < batch.requests.size()) {
    for (Batch& skipped : std::exchange(skipped_, {})) Enqueue(std::move(skipped));
  } else if (batch.reproducible) {
    skipped_.push_back(
        {.requests = batch.requests, .conversation = batch.conversation, .reproducible = true});
  }
  return Enqueue(std::move(batch));
}

std::vector<Future<std::vector<Completion>>> GenerationService::Enqueue(Batch batch) {
  may_hold_memory_ = true;
  const auto on_end = batch.on_end ? std::make_shared<const OnEnd>(batch.on_end) : nullptr;
  const int64_t first = next_group_.fetch_add(std::ssize(batch.requests));
  std::map<int64_t, Group> groups;
  std::vector<Future<std::vector<Completion>>> futures;
  for (int prompt = 0; prompt < std::ssize(batch.requests); ++prompt) {
    // The task runs only while the service exists, even if the future outlives the service.
    const auto cancel = [this, tasks = tasks_, id = first + prompt] {
      tasks->Push([this, id] { End(id, absl::CancelledError()); });
    };
    const Promise<std::vector<Completion>> promise("generate", cancel);
    futures.push_back(promise.future());
    if (!batch.recalled.contains(prompt)) {
      groups.emplace(first + prompt, Group{promise, prompt, batch.ended, on_end});
      continue;
    }
    std::vector<Completion> completions;
    for (const wire::Completion& recalled : batch.recalled.at(prompt)) {
      completions.push_back(CompletionOf(recalled, prompt));
      if (batch.ended != nullptr) batch.ended->Push(completions.back());
    }
    promise.Set(std::move(completions));
  }
  if (groups.empty()) return futures;
  tasks_->Push([this, first, groups = std::move(groups), batch = std::move(batch)]() mutable {
    groups_.merge(groups);
    if (batch.reproducible) {
      queued_.push_back({first, std::move(batch)});
    } else {
      Start({first, std::move(batch)});
    }
  });
  return futures;
}

int64_t GenerationService::Stream(wire::GenerationRequest request, int64_t conversation,
                                  OnOutput on_output) {
  const int64_t id = next_group_++;
  Batch batch = {.requests = {}, .conversation = conversation};
  batch.requests.push_back(std::move(request));
  tasks_->Push([this, id, batch = std::move(batch), on_output = std::move(on_output)]() mutable {
    groups_.emplace(id, Group{.promise = Promise<std::vector<Completion>>("generate"),
                              .on_output = std::move(on_output)});
    Start({id, std::move(batch)});
  });
  return id;
}

void GenerationService::Abort(int64_t id) {
  tasks_->Push([this, id] { End(id, absl::CancelledError()); });
}

void GenerationService::Expect(const std::vector<Future<std::vector<Completion>>>& work,
                               const Drills& drills) {
  may_hold_memory_ = true;
  std::erase_if(expected_,
                [](const auto& earlier) { return earlier.WaitFor(absl::ZeroDuration()); });
  expected_.insert(expected_.end(), work.begin(), work.end());
  if (!drills.empty()) tasks_->Push([this, drills] { clock_.Inject(drills); });
}

void GenerationService::SetTokenTexts(std::vector<std::string> texts) {
  tasks_->Push(
      [this, texts = std::move(texts)]() mutable { clock_.SetTokenTexts(std::move(texts)); });
}

void GenerationService::ForgetConversations() {
  skipped_.clear();
  tasks_->Push([this] { clock_.ForgetConversations(); });
}

void GenerationService::Drain() {
  if (!std::exchange(may_hold_memory_, false)) return;
  for (const auto& work : std::exchange(expected_, {})) work.WaitFor(absl::InfiniteDuration());
  const Promise<bool> idle("generate");
  tasks_->Push([this, idle] { awaiting_idle_.push_back(idle); });
  // Any error of a request is left for the holder of that request's future to see.
  idle.future().WaitFor(absl::InfiniteDuration());
  std::ignore = actors_.Broadcast(builtin::Rollout::kRelease, wire::Nothing());
  ForgetConversations();
}

void GenerationService::MakeRoom() {
  if (is_colocated_) Drain();
}

absl::Status GenerationService::CheckIdleReplicas() {
  const Promise<bool> checked("generate");
  tasks_->Push([this, checked] { awaiting_check_.push_back(checked); });
  return checked.future().Get().status();
}

void GenerationService::Serve() {
  DoNotCountAsCaller();
  tasks_->Drain([this](const std::function<void()>& task) {
    task();
    clock_.Advance(/*in_order=*/reproducible_groups_ > 0);
    // The previous batch's last calls must have returned, so that each batch starts alike.
    while (!queued_.empty() && reproducible_groups_ == 0 && !clock_.is_winding_down()) {
      Start(std::move(queued_.front()));
      queued_.pop_front();
      clock_.Advance(/*in_order=*/true);
    }
    if (!clock_.is_winding_down()) {
      for (const Promise<bool>& checked : std::exchange(awaiting_check_, {}))
        unseen_failure_.ok() ? checked.Set(true) : checked.Fail(unseen_failure_);
    }
    if (awaiting_idle_.empty() || !queued_.empty() || clock_.has_calls()) return;
    for (const Promise<bool>& idle : std::exchange(awaiting_idle_, {})) idle.Set(true);
  });
  for (const auto& [id, group] : groups_)
    group.promise.Fail(absl::CancelledError("the training run has ended"));
}

void GenerationService::Start(QueuedBatch queued) {
  Batch& batch = queued.batch;
  clock_.Inject(batch.drills);
  const int64_t prompts = std::ssize(batch.requests);
  for (int64_t i = 0; i < prompts; ++i) {
    const auto found = groups_.find(queued.first_group + i);
    if (found == groups_.end()) continue;  // The group was recalled, or has been cancelled.
    Group& group = found->second;
    group.unfinished = batch.requests[i].random_streams_size();
    group.drawn.resize(group.unfinished);
    group.reproducible = batch.reproducible;
    reproducible_groups_ += batch.reproducible ? 1 : 0;
    if (const auto follower = batch.on_progress.extract(group.prompt)) {
      group.on_progress = std::move(follower.mapped());
      batch.requests[i].mutable_sampling()->set_streams(true);
    }
    if (const auto begun = batch.begun.extract(group.prompt)) {
      Continue(found->first, batch.requests[i], std::move(begun.mapped()), batch.conversation);
      continue;
    }
    const bool is_split =
        batch.reproducible && batch.conversation == 0 && i >= prompts / replicas_ * replicas_;
    const int64_t parts = is_split ? PartsOfLastGroups(prompts, group.unfinished, replicas_) : 1;
    AddParts(found->first, std::move(batch.requests[i]), static_cast<int>(parts),
             batch.conversation);
  }
}

void GenerationService::AddParts(int64_t group, wire::GenerationRequest request, int parts,
                                 int64_t conversation) {
  const std::vector<uint64_t> streams(request.random_streams().begin(),
                                      request.random_streams().end());
  const auto start_of = [&](int part) { return part * std::ssize(streams) / parts; };
  for (int part = 0; part < parts; ++part) {
    wire::GenerationRequest own = part + 1 < parts ? request : std::exchange(request, {});
    own.mutable_random_streams()->Assign(streams.begin() + start_of(part),
                                         streams.begin() + start_of(part + 1));
    AddPart({group, static_cast<int>(start_of(part))}, std::move(own), conversation);
  }
}

// Each sample becomes a request of its own, whose prompt ends with the tokens that it has.
void GenerationService::Continue(int64_t group, const wire::GenerationRequest& request,
                                 BegunSamples begun, int64_t conversation) {
  for (int sample = 0; sample < request.random_streams_size(); ++sample) {
    auto& [completion, has_ended] = begun[sample];
    completion.set_sample(sample);
    groups_.at(group).drawn[sample].completion = completion;
    if (has_ended) {
      EndSample(group, sample);
    } else {
      AddPart({group, sample}, RequestForRest(request, completion), conversation);
    }
  }
}

void GenerationService::AddPart(Part part, wire::GenerationRequest request, int64_t conversation) {
  request.set_id(next_part_++);
  parts_[request.id()] = part;
  groups_.at(part.group).parts.push_back(request.id());
  clock_.Add(std::move(request), conversation);
}

void GenerationService::Grow(const wire::Completion& addition) {
  const Part part = parts_.at(addition.request());
  const Group& group = groups_.at(part.group);
  if (group.on_output != nullptr) return group.on_output(addition, false);
  wire::Completion piece = addition;
  piece.set_sample(part.first_sample + addition.sample());
  group.on_progress(piece, /*has_ended=*/false);
}

void GenerationService::Complete(const wire::Completion& completion, int replica) {
  const Part part = parts_.at(completion.request());
  Group& group = groups_.at(part.group);
  const int sample = part.first_sample + completion.sample();
  Drawn& drawn = group.drawn.at(sample);
  if (drawn.completion.tokens().empty()) drawn.replica = replica;
  AppendPiece(completion, drawn.completion);
  drawn.completion.set_sample(sample);
  // A group's last sample is kept together with the whole group.
  if (group.on_progress != nullptr && group.unfinished > 1)
    group.on_progress(drawn.completion, /*has_ended=*/true);
  EndSample(part.group, sample);
}

void GenerationService::EndSample(int64_t group, int sample) {
  Group& own = groups_.at(group);
  if (own.ended != nullptr) own.ended->Push(CompletionOf(own.drawn[sample].completion, own.prompt));
  if (--own.unfinished == 0) End(group, absl::OkStatus());
}

void GenerationService::End(int64_t group, const absl::Status& status) {
  const auto removed = groups_.extract(group);
  if (removed.empty()) return;
  Group& ended = removed.mapped();
  for (const int64_t part : ended.parts) {
    clock_.Cancel(part);
    parts_.erase(part);
  }
  reproducible_groups_ -= ended.reproducible ? 1 : 0;
  if (ended.on_output != nullptr) {
    if (!status.ok()) return ended.on_output(status, true);
    return ended.on_output(std::move(ended.drawn.front().completion), true);
  }
  if (!status.ok()) return ended.promise.Fail(status);
  if (ended.on_end != nullptr) (*ended.on_end)(ended.prompt, ended.drawn);
  std::vector<Completion> completions;
  completions.reserve(ended.drawn.size());
  for (const Drawn& drawn : ended.drawn)
    completions.push_back(CompletionOf(drawn.completion, ended.prompt));
  ended.promise.Set(std::move(completions));
}

}  // namespace rankherd
