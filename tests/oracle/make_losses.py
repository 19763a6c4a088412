"""Writes tests/fixtures/losses.json: each advantage, loss and schedule, from verl and TRL.

    unshare --net --map-root-user PEERS/bin/python tests/oracle/make_losses.py

PEERS is the environment of environments/peers.txt.
"""

import itertools
import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from transformers import get_linear_schedule_with_warmup
from trl.rewards import get_soft_overlong_punishment
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils import torch_functional
from verl.workers.config import ActorConfig

GROUP = 4
HORIZON = 9
LENGTHS = [3, 9, 1, 5, 7, 2, 9, 4, 6, 1, 8, 3]
REWARDS = [1.0, 0.0, 0.0, 0.0, 0.25, -1.5, 3.0, 0.25, 2.0, 2.0, 2.0, 2.0]
MASK = (torch.arange(HORIZON) < torch.tensor(LENGTHS)[:, None]).float()
PLAIN = {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": 3.0, "kl_coef": 0.0, "entropy_coef": 0.0}
EXTRAS = {"clip_high": 0.28, "dual_clip": 1.5, "kl_coef": 0.3, "entropy_coef": 0.1}


def ragged(table):
    return [row[:length] for row, length in zip(table.tolist(), LENGTHS, strict=True)]


def advantages():
    rewards = torch.zeros_like(MASK)
    rewards[:, 0] = torch.tensor(REWARDS)
    inputs = (rewards, MASK, np.arange(len(LENGTHS)) // GROUP)
    grpo = core_algos.compute_grpo_outcome_advantage
    return {
        "grpo": grpo(*inputs)[0],
        "dr-grpo": grpo(*inputs, norm_adv_by_std_in_grpo=False)[0],
        "rloo": core_algos.compute_rloo_outcome_advantage(*inputs)[0],
    }


def loss_case(tensors, settings):
    logprobs, entropy = (tensors[name].clone().requires_grad_() for name in ("now", "entropy"))
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=GROUP,
        use_dynamic_bsz=True,
        clip_ratio_low=settings["clip_low"],
        clip_ratio_high=settings["clip_high"],
        clip_ratio_c=settings["dual_clip"],
    )
    weights = None
    if "importance_cap" in settings:
        weights, _ = compute_rollout_correction_weights(
            tensors["old"] - tensors["rollout"], MASK, "token", settings["importance_cap"]
        )
    name = settings["objective"]
    objective = core_algos.get_policy_loss_fn("vanilla" if name == "ppo" else name)
    mode = settings["loss"]
    policy, figures = objective(
        tensors["old"], logprobs, advantages()["grpo"], MASK, mode, config, weights
    )
    kl = core_algos.agg_loss(
        core_algos.kl_penalty(logprobs, tensors["ref"], "low_var_kl"), MASK, mode
    )
    bonus = core_algos.agg_loss(entropy, MASK, mode)
    total = policy + settings["kl_coef"] * kl - settings["entropy_coef"] * bonus
    total.backward()
    return {
        "settings": settings,
        "total": total.item(),
        "pg_loss": policy.item(),
        "kl_loss": kl.item(),
        "pg_clipfrac": figures["actor/pg_clipfrac"],
        "ppo_kl": figures["actor/ppo_kl"],
        "gradient": ragged(logprobs.grad),
        "entropy_gradient": ragged(entropy.grad),
    }


def loss_cases(tensors):
    modes = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
    kinds = [*(("ppo", mode) for mode in modes), ("gspo", "seq-mean-token-mean")]
    kinds.append(("cispo", "token-mean"))
    options = [PLAIN, {**PLAIN, **EXTRAS, "importance_cap": 1.2}]
    return [
        loss_case(tensors, {"objective": objective, "loss": mode, **option})
        for (objective, mode), option in itertools.product(kinds, options)
    ]


def gae_case(tensors, gamma, lam, kl_coef):
    rewards = -kl_coef * core_algos.kl_penalty(tensors["old"], tensors["ref"], "kl") * MASK
    rewards[range(len(LENGTHS)), torch.tensor(LENGTHS) - 1] += torch.tensor(REWARDS)
    found = core_algos.compute_gae_advantage_return(rewards, tensors["values"], MASK, gamma, lam)
    settings = {"gamma": gamma, "lam": lam, "kl_coef": kl_coef}
    return settings | dict(zip(("advantages", "returns"), map(ragged, found), strict=True))


def value_loss_case(tensors, mode):
    values = tensors["new_values"].clone().requires_grad_()
    loss, clipped = core_algos.compute_value_loss(
        values, tensors["returns"], tensors["values"], MASK, 0.5, mode
    )
    loss.backward()
    figures = {"vf_loss": loss.item(), "vf_clipfrac": clipped.item()}
    return {"loss": mode, "value_clip": 0.5, "gradient": ragged(values.grad), **figures}


def rates(schedule, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = schedule(optimizer, **settings)
    found = []
    for _ in range(12):
        found.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return found


def schedules():
    cosine = torch_functional.get_cosine_schedule_with_warmup
    span = {"num_warmup_steps": 3, "num_training_steps": 12}
    found = [
        (
            "constant",
            0,
            rates(torch_functional.get_constant_schedule_with_warmup, num_warmup_steps=3),
        ),
        ("cosine", 0, rates(cosine, **span)),
        ("cosine", 0.1, rates(cosine, **span, min_lr_ratio=0.1)),
        ("linear", 0, rates(get_linear_schedule_with_warmup, **span)),
    ]
    return [dict(zip(("schedule", "min_lr_ratio", "rates"), row, strict=True)) for row in found]


def main():
    torch.manual_seed(0)
    now = -3 * torch.rand(MASK.shape)
    tensors = {name: now + 0.5 * torch.randn(MASK.shape) for name in ("old", "ref", "rollout")}
    tensors |= {"now": now, "entropy": 2 * torch.rand(MASK.shape)}
    tensors |= {name: torch.randn(MASK.shape) for name in ("values", "new_values", "returns")}
    penalty = get_soft_overlong_punishment(max_completion_len=HORIZON, soft_punish_cache=4)
    fixture = {
        "versions": {name: version(name) for name in ("verl", "trl", "transformers")},
        "group": GROUP,
        "horizon": HORIZON,
        "rewards": REWARDS,
        "advantages": {name: table[:, 0].tolist() for name, table in advantages().items()},
        **{name: ragged(table) for name, table in tensors.items()},
        "losses": loss_cases(tensors),
        "gae": [gae_case(tensors, *case) for case in [(1, 1, 0), (0.97, 0.9, 0.2), (1, 0, 0)]],
        "value_losses": [
            value_loss_case(tensors, m) for m in ("token-mean", "seq-mean-token-mean")
        ],
        "schedules": schedules(),
        "penalties": penalty([[0] * length for length in range(1, HORIZON + 1)]),
    }
    (Path(__file__).parents[1] / "fixtures/losses.json").write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
