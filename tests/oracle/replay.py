"""Replays a run's samples.jsonl in plain PyTorch and transformers, one sample at a time.

    python tests/oracle/replay.py RUN_FOLDER

It shares no code with rankherd, and takes from the run only its job, tokens and rewards.
"""

import copy
import itertools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
import yaml
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForTokenClassification,
    get_scheduler,
)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


PER_TOKEN = (
    "rollout_logprobs",
    "ref_logprobs",
    "values",
    "returns",
    "token_advantages",
    "token_versions",
)


def only_sampled(sample):
    """Returns a sample whose lists have only its sampled tokens, over all of its `sequences`."""
    sequences = [sample, *sample.get("further_sequences", [])]
    masks = [own.get("response_mask", [1] * len(own["response_ids"])) for own in sequences]
    pairs = list(zip(sequences, masks, strict=True))
    lists = {
        name: [x for own, mask in pairs for x in itertools.compress(own[name], mask)]
        for name in ("response_ids", *PER_TOKEN)
        if sample.get(name) is not None
    }
    return sample | lists | {"sequences": [(own, torch.tensor(mask) == 1) for own, mask in pairs]}


def load_model(folder, may_lack=()):
    """It must use every weight that is there, and lack only those in `may_lack`, which are 0."""
    config = AutoConfig.from_pretrained(folder)
    sees = hasattr(config, "vision_config")
    loader = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    if (config.architectures or [""])[0].endswith("ForTokenClassification"):
        loader = AutoModelForTokenClassification
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    for name in set(report["missing_keys"]) & set(may_lack):
        model.get_parameter(name).data.zero_()
    report["missing_keys"] = set(report["missing_keys"]) - set(may_lack)
    assert not any(report.values()), report
    return model


def logits_of(model, prompt, response, processed):
    tokens = torch.tensor([prompt + response])
    if processed is None:
        return model(tokens).logits[0]
    assert processed["input_ids"].tolist() == [prompt]
    kinds = torch.nn.functional.pad(processed["mm_token_type_ids"], (0, len(response)))
    images = {key: processed.get(key) for key in ("pixel_values", "image_grid_thw")}
    # transformers finds the images' places by their token, which a response may also have drawn.
    mask = (kinds == 1)[..., None].expand(-1, -1, model.config.text_config.hidden_size)
    with mock.patch.object(model.model, "get_placeholder_mask", return_value=(mask, None)):
        return model(tokens, mm_token_type_ids=kinds, **images).logits[0]


def score_response(model, prompt, response, temperature, processed=None):
    """The log-prob of each of its tokens, and the entropy where each was drawn.

    For a model with a tower, `processed` is what its processor makes of the prompt.
    """
    logits = logits_of(model, prompt, response, processed)[len(prompt) - 1 : -1]
    table = (logits / temperature).log_softmax(-1)
    entropies = -(table.exp() * table).sum(-1)
    return table[range(len(response)), response], entropies


def gradient_error(model, norm, folder):
    """The largest of any parameter, relative to its norm or a thousandth of the whole's."""
    parameters = dict(model.named_parameters())
    if (adapters := folder / "adapter_model.safetensors").exists():
        logged = load_file(adapters)
        parameters = {
            "base_model.model." + name.replace(".default", ""): p
            for name, p in parameters.items()
            if "lora_" in name
        }
    else:
        unused = [name for name, p in parameters.items() if not p.grad.any()]
        logged = load_model(folder, may_lack=unused).state_dict()
    errors = [
        (logged[name] - p.grad).norm() / p.grad.norm().clamp(min=norm.item() / 1000)
        for name, p in parameters.items()
    ]
    return torch.stack(errors).max().item()


def grpo_loss(logprobs, entropy, old, ref, sampled, advantages, settings):
    """The loss of each token of one response."""
    log_ratio = logprobs - old
    if settings["objective"] == "gspo":
        log_ratio = log_ratio.mean().detach() + logprobs - logprobs.detach()
    ratio = log_ratio.clamp(-20, 20).exp()
    clipped = ratio.clamp(1 - settings["clip_low"], 1 + settings["clip_high"])
    loss = torch.max(-advantages * ratio, -advantages * clipped)
    if settings["objective"] == "ppo":
        loss = torch.where(advantages < 0, loss.minimum(-settings["dual_clip"] * advantages), loss)
    if settings["objective"] == "cispo":
        loss = -advantages * clipped.detach() * logprobs
    if settings["importance_cap"]:
        loss = loss * (old - sampled).exp().clamp(max=settings["importance_cap"])
    gap = (ref - logprobs).clamp(-20, 20)
    kl = (gap.exp() - gap - 1).clamp(-10, 10)
    return loss + settings["kl_coef"] * kl - settings["entropy_coef"] * entropy


def divisor(sample, samples, job):
    return {
        "token-mean": sum(len(other["response_ids"]) for other in samples),
        "seq-mean-token-mean": len(samples) * len(sample["response_ids"]),
        "seq-mean-token-sum-norm": len(samples) * job["rollout"]["max_new_tokens"],
    }[job["grpo"]["loss"]]


def advantages_of(group, estimator):
    scored = torch.tensor(
        [s["reward"] for s in group if s["reward"] is not None], dtype=torch.double
    )
    if len(scored.unique()) < 2:
        return [0.0] * len(group)
    estimate = {
        "grpo": lambda r: (r - scored.mean()) / (scored.std() + 1e-6),
        "dr-grpo": lambda r: r - scored.mean(),
        "rloo": lambda r: r - (scored.sum() - r) / (len(scored) - 1),
    }[estimator]
    return [0.0 if s["reward"] is None else estimate(s["reward"]).item() for s in group]


@dataclass
class Replay:
    """The final policy, and how far the run was from it in each step."""

    policy: torch.nn.Module
    grad_norms: list = field(default_factory=list)
    grad_norm_error: float = 0.0
    """Relative."""
    first_gradient_error: float | None = None
    """With log.gradients. Only in the first update do both sides have the very same weights."""
    entropy_error: float = 0.0
    rollout_logprob_error: float = 0.0
    ref_logprob_error: float = 0.0
    advantage_error: float = 0.0

    def note(self, name, ours, theirs):
        error = (torch.as_tensor(ours) - torch.as_tensor(theirs)).abs().max().nan_to_num(torch.inf)
        setattr(self, name, max(getattr(self, name), error.item()))


class Trainer:
    """Trains on a run's samples, and notes in `result` how far the run's own figures are."""

    def __init__(self, folder, processed):
        self.processed = processed
        self.folder = folder
        self.job = job = yaml.safe_load((folder / "job.yaml").read_text())
        self.policy = load_model(job["model"])
        self.reference = copy.deepcopy(self.policy)
        if lora := job["policy"].get("lora"):
            from peft import PeftModel

            # PEFT adds the adapters in place, and freezes the rest. A job with new adapters cannot
            # be replayed, as it does not store their first values.
            PeftModel.from_pretrained(self.policy, lora["adapter"], is_trainable=True)
        settings = job["optimizer"]
        frozen = job["policy"].get("freeze_vision")
        self.trained = [
            p
            for n, p in self.policy.named_parameters()
            if p.requires_grad and not (frozen and "visual" in n)
        ]
        self.optimizer = torch.optim.AdamW(
            self.trained, **{key: settings[key] for key in ("lr", "weight_decay", "betas", "eps")}
        )
        name = settings["schedule"].replace("constant", "constant_with_warmup")
        self.schedule = get_scheduler(name, self.optimizer, settings["warmup_steps"], job["steps"])
        self.result = Replay(self.policy)
        self.samplers = {}  # By weight version, where samples may be stale.
        self.version = 0
        self.loss_settings = job["grpo"]

    def score(self, model, sample):
        temperature = self.job["rollout"]["temperature"]
        processed = self.processed and self.processed[sample["row"]]
        parts = [
            torch.stack(
                score_response(
                    model, own["prompt_ids"], own["response_ids"], temperature, processed
                )
            )[:, mask]
            for own, mask in sample["sequences"]
        ]
        return torch.cat(parts, 1)

    def prepare_all(self, groups):
        """Gives each sample its `truth`, and returns each group's samples that have a loss."""
        trained = list(map(self.prepare, groups))
        for group in groups:
            advantages = advantages_of(group, self.job["grpo"]["advantage"])
            for sample, advantage in zip(group, advantages, strict=True):
                sample["truth"]["advantages"] = torch.tensor(advantage)
                self.result.note("advantage_error", sample["advantage"], advantage)
        return trained

    @torch.no_grad()
    def prepare(self, group):
        for sample in group:
            old, _ = self.score(self.policy, sample)
            ref, _ = self.score(self.reference, sample)
            sampled = old
            versions = torch.tensor(sample.get("token_versions", []))
            for version in versions.unique().tolist():
                own, _ = self.score(self.samplers[version], sample)
                sampled = torch.where(versions == version, own, sampled)
            sample["truth"] = {"old": old, "ref": ref, "sampled": sampled}
            self.result.note("rollout_logprob_error", sample["rollout_logprobs"], sampled)
            if self.job["grpo"]["kl_coef"] > 0:
                self.result.note("ref_logprob_error", sample["ref_logprobs"], ref)
        masked = "length" if self.job["grpo"]["mask_truncated"] else None
        return [s for s in group if s["reward"] is not None and s["stop"] != masked]

    def update(self, samples):
        """Returns the gradient's norm and the mean entropy."""
        job, policy = self.job, self.policy
        # A weight that no sample reaches still decays.
        policy.requires_grad_(False)
        for parameter in policy.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for parameter in self.trained:
            parameter.requires_grad_()
        tokens = sum(len(sample["response_ids"]) for sample in samples)
        entropy = 0
        for sample in samples:
            logprobs, entropies = self.score(policy, sample)
            entropy += entropies.sum().item() / tokens
            loss = grpo_loss(logprobs, entropies, **sample["truth"], settings=self.loss_settings)
            (loss.sum() / divisor(sample, samples, job)).backward()
        norm = torch.stack([p.grad.double().norm() for p in policy.parameters()]).norm()
        if job["log"].get("gradients") and self.version == 0:
            logged = self.folder / "gradients/update-1"
            self.result.first_gradient_error = gradient_error(policy, norm, logged)
        torch.nn.utils.clip_grads_with_norm_(
            policy.parameters(), job["optimizer"]["grad_clip"], norm.float()
        )
        self.optimizer.step()
        self.version += 1
        return norm.item(), entropy

    def step(self, samples, metrics):
        job = self.job
        if job["rollout"]["max_staleness"]:
            self.samplers[self.version] = copy.deepcopy(self.policy)
        kept = [only_sampled(sample) for sample in samples if not sample["dropped"]]
        count = job["grpo"]["samples_per_prompt"]
        groups = self.prepare_all([kept[at : at + count] for at in range(0, len(kept), count)])
        size = job["grpo"]["mini_batch_prompts"] or job["data"]["prompts_per_step"]
        updates = [
            self.update(list(itertools.chain(*groups[first : first + size])))
            for _ in range(job["grpo"]["update_epochs"])
            for first in range(0, len(groups), size)
            if any(groups[first : first + size])
        ]
        self.schedule.step()
        norm, entropy = torch.tensor(updates, dtype=torch.double).mean(0).tolist()
        self.result.note("entropy_error", metrics.get("actor/entropy", torch.nan), entropy)
        self.result.grad_norms.append(norm)
        self.result.note("grad_norm_error", metrics["actor/grad_norm"] / norm, 1.0)


def replay(folder, processed=None, kind=Trainer):
    """For a model with a tower, `processed` has its processor's result for each row of the data."""
    folder = Path(folder)
    trainer = kind(folder, processed)
    steps = itertools.groupby(read_lines(folder / "samples.jsonl"), lambda s: s["step"])
    for (_, samples), metrics in zip(steps, read_lines(folder / "metrics.jsonl"), strict=True):
        trainer.step(samples, metrics)
    return trainer.result


def assert_replays(folder, steps=3, processed=None):
    result = replay(folder, processed)
    assert len(result.grad_norms) == steps
    assert min(result.grad_norms) > 0
    assert result.grad_norm_error < 1e-3
    assert result.rollout_logprob_error < 1e-3
    assert result.ref_logprob_error < 1e-3
    assert result.advantage_error < 1e-6
    return result


if __name__ == "__main__":
    figures = {name: x for name, x in vars(replay(sys.argv[1])).items() if name != "policy"}
    print(json.dumps(figures, indent=2))
