"""GRPO, as the built-in recipe does it with one update in each step."""

import numpy as np

import rankherd


def main(job: rankherd.Job) -> None:
    training = job.training

    def step(number: int) -> dict[str, float]:
        prompts = training.data.draw()
        completions = training.rollout.generate(prompts).get()
        scores = training.rewards.score(prompts, completions).get()

        # A response's advantage compares it with the other responses to its prompt.
        rewards = np.array([score.total for score in scores]).reshape(len(prompts), -1)
        centered = rewards - rewards.mean(axis=1, keepdims=True)
        advantages = centered / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-6)

        tokens = sum(len(completion.tokens) for completion in completions)
        sequences = [
            rankherd.Sequence(
                prompts[completion.prompt],
                completion.tokens,
                weights=1 / tokens,
                advantages=advantage,
            )
            for completion, advantage in zip(completions, advantages.flat, strict=True)
        ]
        if training.policy.loss.kl_coef > 0:
            reference = training.reference.logprobs(sequences).get()
            for sequence, logprobs in zip(sequences, reference, strict=True):
                sequence.ref_logprobs = logprobs

        result = training.policy.backward(sequences).get()
        update = training.policy.update()
        return {"reward": rewards.mean(), "kl": result.kl_loss, "grad_norm": update.grad_norm}

    training.run(step)
