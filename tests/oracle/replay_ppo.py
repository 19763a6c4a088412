"""Replays a run of PPO, with transformers' token classifier as its critic."""

import itertools

import torch
from replay import Trainer, divisor, gradient_error, replay
from transformers import AutoModelForTokenClassification, get_scheduler


def load_critic(folder):
    """What the files lack of the value head starts at zero."""
    critic, report = AutoModelForTokenClassification.from_pretrained(
        folder, num_labels=1, dtype=torch.float32, output_loading_info=True
    )
    assert set(report["missing_keys"]) <= {"score.weight", "score.bias"}
    for name in report["missing_keys"]:
        critic.get_parameter(name).data.zero_()
    return critic.eval()


def values_of(critic, sample):
    values = []
    for own, mask in sample["sequences"]:
        tokens = torch.tensor([own["prompt_ids"] + own["response_ids"]])
        values.append(critic(tokens).logits[0, len(own["prompt_ids"]) - 1 : -1, 0][mask])
    return torch.cat(values)


def gae(rewards, values, gamma, lam):
    """The definition, as a discounted sum of temporal differences."""
    differences = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
    discounts = (gamma * lam) ** torch.arange(len(values)).float()
    return torch.stack([differences[t:] @ discounts[: len(values) - t] for t in range(len(values))])


class PpoTrainer(Trainer):
    def __init__(self, folder, processed):
        super().__init__(folder, processed)
        job, settings = self.job, self.job["optimizer"]
        self.critic = self.result.critic = load_critic(job["critic"]["model"] or job["model"])
        self.critic_optimizer = torch.optim.AdamW(
            self.critic.parameters(),
            lr=job["critic"]["lr"],
            **{key: settings[key] for key in ("weight_decay", "betas", "eps")},
        )
        name = settings["schedule"].replace("constant", "constant_with_warmup")
        self.critic_schedule = get_scheduler(
            name, self.critic_optimizer, settings["warmup_steps"], job["steps"]
        )
        self.penalty = job["grpo"]["kl_coef"] * job["ppo"]["kl_in_reward"]
        self.loss_settings = job["grpo"] | {"kl_coef": job["grpo"]["kl_coef"] - self.penalty}
        self.result.value_error = self.result.critic_error = 0.0

    @torch.no_grad()
    def prepare_all(self, groups):
        trained = list(map(self.prepare, groups))
        samples = list(itertools.chain(*trained))
        for sample in samples:
            truth, values = sample["truth"], values_of(self.critic, sample)
            rewards = -self.penalty * (truth["old"] - truth["ref"])
            rewards[-1] += sample["reward"]
            advantages = gae(rewards, values, self.job["ppo"]["gamma"], self.job["ppo"]["lam"])
            truth["advantages"], sample["critic"] = advantages, (values, advantages + values)
            self.result.note("value_error", sample["values"], values)
            self.result.note("value_error", sample["returns"], advantages + values)
        every = torch.cat([sample["truth"]["advantages"] for sample in samples])
        for sample in samples:
            whitened = (sample["truth"]["advantages"] - every.mean()) / (every.var() + 1e-8).sqrt()
            sample["truth"]["advantages"] = whitened
            self.result.note("advantage_error", sample["token_advantages"], whitened)
        return trained

    def update(self, samples):
        self.critic.zero_grad()
        clip, total = self.job["ppo"]["value_clip"], 0
        for sample in samples:
            values, (old, returns) = values_of(self.critic, sample), sample["critic"]
            clipped = old + (values - old).clamp(-clip, clip)
            loss = torch.max((values - returns) ** 2, (clipped - returns) ** 2).sum() / 2
            loss = loss / divisor(sample, samples, self.job)
            loss.backward()
            total += loss.item()
        if self.job["log"]["gradients"] and self.version == 0:
            norm = torch.stack([p.grad.norm() for p in self.critic.parameters()]).norm()
            logged = self.folder / "gradients/critic-update-1"
            self.result.first_critic_gradient_error = gradient_error(self.critic, norm, logged)
        limit = self.job["optimizer"]["grad_clip"]
        norm = torch.nn.utils.clip_grad_norm_(self.critic.parameters(), limit)
        self.critic_optimizer.step()
        self.critic_updates.append([total, norm.item()])
        return super().update(samples)

    def step(self, samples, metrics):
        self.critic_updates = []
        super().step(samples, metrics)
        self.critic_schedule.step()
        ours = torch.tensor([metrics["critic/vf_loss"], metrics["critic/grad_norm"]])
        self.result.note("critic_error", ours / torch.tensor(self.critic_updates).mean(0), 1.0)


def assert_ppo_replays(folder, steps):
    result = replay(folder, kind=PpoTrainer)
    assert len(result.grad_norms) == steps and min(result.grad_norms) > 0
    for name in ("grad_norm", "rollout_logprob", "ref_logprob", "value", "advantage", "critic"):
        assert getattr(result, f"{name}_error") < 1e-3, name
    return result
