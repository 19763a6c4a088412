"""Direct preference optimization (DPO), on rows with a prompt, `chosen` and `rejected`."""

import torch

import rankherd


def main(job: rankherd.Job) -> None:
    training = job.training
    beta = job.arguments["beta"]
    end = training.data.stop_tokens[0]

    def step(number: int) -> dict[str, float]:
        # The two responses of a row are adjacent, so their prompt is computed once.
        sequences = [
            rankherd.Sequence(prompt, [*training.data.encode(prompt.columns[name]), end])
            for prompt in training.data.draw()
            for name in ("chosen", "rejected")
        ]
        reference = training.reference.logprobs(sequences).get()
        reference_sums = torch.tensor([logprobs.sum() for logprobs in reference])
        metrics = {}

        def loss(logprobs: list[torch.Tensor]) -> torch.Tensor:
            rewards = beta * (torch.stack([own.sum() for own in logprobs]) - reference_sums)
            margins = rewards[0::2] - rewards[1::2]
            metrics["margin"] = margins.mean().item()
            metrics["accuracy"] = (margins > 0).float().mean().item()
            return -torch.nn.functional.logsigmoid(margins).mean()

        value = training.policy.differentiate(sequences, loss)
        update = training.policy.update()
        return {"loss": value, **metrics, "grad_norm": update.grad_norm}

    training.run(step)
