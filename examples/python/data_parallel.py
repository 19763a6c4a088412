"""A plain PyTorch data-parallel loop. It survives the loss of a rank with the same result."""

from typing import Any

import torch

import rankherd


class Trainer(rankherd.Actor):
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)]
        self.model = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.step, self.loss = 0, 0.0
        if self.inheritance:
            self.load(self.inheritance)

    def train(self, step: int) -> float:
        # A fault may have come between this update and the driver's record of it.
        if step == self.step:
            return self.loss
        generator = torch.Generator().manual_seed(step * self.gang_size + self.rank)
        inputs = torch.randn(64, 8, generator=generator).to(self.device)
        targets = inputs.sin().sum(dim=1, keepdim=True)
        loss = torch.nn.functional.mse_loss(self.model(inputs), targets) / self.gang_size
        self.optimizer.zero_grad()
        loss.backward()
        for name, parameter in self.model.named_parameters():
            self.group.all_reduce(parameter.grad, label=name)
        total = self.group.all_reduce(loss.detach(), label="loss").item()
        # The state changes only after the last collective, so a fault cannot leave half an update.
        self.optimizer.step()
        self.step, self.loss = step, total
        return self.loss

    def last_step(self) -> int:
        return self.step

    def bequeath(self) -> Any:
        return self.step, self.loss, self.model.state_dict(), self.optimizer.state_dict()

    def load(self, state: Any) -> None:
        self.step, self.loss, model, optimizer = state
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


def main(job: rankherd.Job) -> None:
    trainers = job.spawn("trainers", Trainer, seed=job.settings["seed"])
    # After a fault, the rank that got furthest gives its state to the others.
    reached = trainers.all.last_step().get()
    last = max(reached)
    trainers.all.load(trainers[reached.index(last)].bequeath().get()).get()
    for step in job.steps(first=last + 1 if last <= job.finished_before else last):
        job.finish_step({"loss": trainers.all.train(step).get()[0]})
    _, _, weights, _ = trainers[0].bequeath().get()
    torch.save(weights, job.folder / "weights.pt")
