"""On-policy distillation: the student samples, and moves toward the teacher on its own tokens."""

import numpy as np

import rankherd


def main(job: rankherd.Job) -> None:
    training = job.training
    teacher = training.frozen("teacher")

    def sample(prompts: list[rankherd.Prompt]) -> tuple[list[rankherd.Sequence], float]:
        """Returns the student's responses, and its KL divergence from the teacher for a token."""
        completions = training.rollout.generate(prompts).get()
        sequences = [rankherd.Sequence(prompts[own.prompt], own.tokens) for own in completions]
        taught = teacher.logprobs(sequences).get()
        tokens = sum(len(completion.tokens) for completion in completions)
        # On the student's own samples, the mean of these gaps estimates the negated KL divergence.
        gaps = [theirs - own.logprobs for theirs, own in zip(taught, completions, strict=True)]
        kl = -float(np.concatenate(gaps).mean())
        for sequence, gap in zip(sequences, gaps, strict=True):
            sequence.weights = 1 / tokens
            sequence.advantages = gap + kl
        return sequences, kl

    def validate(number: int) -> dict[str, float]:
        _, kl = sample(training.data.validation())
        job.say(f"after step {number}, the KL divergence on held-out prompts is {kl:.3f}")
        return {"validation/kl": kl}

    def step(number: int) -> dict[str, float]:
        before = validate(0) if number == 1 else {}
        sequences, kl = sample(training.data.draw())
        training.policy.backward(sequences).get()
        return {"kl": kl, "grad_norm": training.policy.update().grad_norm, **before}

    training.run(step, validate)
