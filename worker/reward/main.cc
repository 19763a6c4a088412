// This is the main program of rankherd-reward, which hosts the reward actor.
#include "actors/reward.h"
#include "rankherd/actor.h"
#include "worker/reward/reward_actor.h"

int main() {
  using rankherd::RewardActor;
  using rankherd::builtin::Reward;
  rankherd::ActorRegistry registry;
  registry.Add<Reward>(&RewardActor::Create)
      .OnDeferred(Reward::kScore, &RewardActor::Score, RewardActor::kLimitWhileQueued)
      .On(Reward::kNeeds, &RewardActor::Needs)
      .On(Reward::kTrace, &RewardActor::Trace);
  return rankherd::RunWorker(registry);
}
