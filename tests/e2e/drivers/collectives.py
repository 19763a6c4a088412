"""A driver that checks each collective. tests/e2e/test_python_actors.py runs it."""

import numpy as np

import rankherd


class Member(rankherd.Actor):
    def check(self, make):
        group, rank = self.group, self.rank
        assert (group.rank, group.size) == (rank, 3)
        assert group.all_reduce(make([[rank, 1], [2, 3]])).tolist() == [[3, 3], [6, 9]]
        assert group.all_reduce(make(rank), "max").tolist() == 2
        assert group.all_gather(make([0] * 3), make([rank, 9])[::2]).tolist() == [0, 1, 2]
        assert group.reduce_scatter(make([0]), make([1, 2, 3])).tolist() == [3 * rank + 3]
        assert group.broadcast(make([rank]), root=1).tolist() == [1]
        assert group.shift(make([0]), make([rank])).tolist() == [(rank - 1) % 3]
        found = group.all_to_all(make([0] * 3 * rank), [rank] * 3, make([rank] * 3), [0, 1, 2])
        assert found.tolist() == [sender for sender in range(3) for _ in range(rank)]
        if rank == 0:
            group.send(make([4, 5]), to=2)
        elif rank == 2:
            assert group.receive(make([0, 0]), source=0).tolist() == [4, 5]
        group.barrier()
        for _ in range(5):
            both = make([rank] * 30_000)
            assert set(group.shift(both, both).tolist()) == {(rank - 1) % 3}
        both = make([10 * rank + peer for peer in range(3)])
        assert group.all_to_all(both, [1] * 3, both, [1] * 3).tolist() == [
            rank,
            10 + rank,
            20 + rank,
        ]

    def check_arrays(self):
        for dtype in (np.float32, np.float64, np.int32, np.int64):
            self.check(lambda values, dtype=dtype: np.array(values, dtype))

    def check_tensors(self):
        import torch

        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            self.check(lambda values, dtype=dtype: torch.tensor(values, dtype=dtype))
        weight = torch.nn.Parameter(torch.full((2,), float(self.rank)))
        assert self.group.broadcast(weight, root=2).tolist() == [2, 2]

    def double(self, tensor):
        return tensor.mul_(2)

    def reduce_a_column(self):
        self.group.all_reduce(np.zeros((2, 2))[:, 0])

    def gather_in(self, name):
        return self.join_group(name).all_gather(np.zeros(2), np.array([self.rank + 0.0])).tolist()


def main(job):
    members = job.spawn("gang", Member)
    try:
        members.all.reduce_a_column().get()
        raise AssertionError("a strided array was taken")
    except rankherd.ActorError as error:
        assert "must be contiguous" in str(error)
    members.all.check_arrays().get()
    job.create_group("ends", [members[2], members[0]])
    assert rankherd.get(members[rank].gather_in("ends") for rank in (0, 2)) == [[2, 0]] * 2
    if job.arguments.get("tensors"):
        import torch

        members.all.check_tensors().get()
        for size in (3, 600):
            tensor = torch.randn(size, 500).bfloat16().t()
            assert all(torch.equal(own, 2 * tensor) for own in members.all.double(tensor).get())
    job.say("all checks have passed")
