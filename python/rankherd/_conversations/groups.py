"""This module runs each prompt's group of episodes, and keeps the groups across a job's recoveries.

A driver that replaces another asks for the same groups again. It takes them over as they are, so no
episode starts anew and no tool is called twice.
"""

import asyncio
import contextlib
import itertools
import json
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

from rankherd._conversations.chat import Picture
from rankherd._conversations.draws import Requester, Rollout
from rankherd._conversations.episode import Episode, Failure, Losses, Stage, Task
from rankherd._conversations.outcomes import context_of, episode_message, error_of
from rankherd._conversations.user_hosts import CallFailed, ProcessLost, UserHost


class _Room:
    """A Room admits whole groups in order, up to a number of episodes, or one group of any size."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._taken = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, count: int) -> AsyncIterator[None]:
        async with self._line:
            while self._taken and self._taken + count > self.size:
                self._freed.clear()
                await self._freed.wait()
            self._taken += count
        try:
            yield
        finally:
            self._taken -= count
            self._freed.set()


class _Group:
    """`start` is an EpisodeGroup message of proto/rankherd/wire/conversation.proto."""

    def __init__(self, stage: Stage, start: dict[str, Any], requester: Requester) -> None:
        self._stage = stage
        self._start = start
        self.step: int = start["step"]
        self.requester = requester
        self.question = 0
        """The id under which the present driver has asked for the group."""
        self.has_begun = False
        self._news: list[dict[str, Any]] = []
        self._send: Callable[[dict[str, Any]], None] = lambda _: None

    def claim(self, question: int, send: Callable[[dict[str, Any]], None]) -> None:
        self.question, self._send = question, send
        self.requester.resume()
        for message in self._news:
            send({"id": question, **message})

    def _announce(self, message: dict[str, Any]) -> None:
        self._news.append(message)
        if self.requester.is_heard:
            self._send({"id": self.question, **message})

    async def run(self, room: _Room, hosts: list[UserHost]) -> None:
        request = self._start["request"]
        seeds = list(map(int, request["random_streams"]))
        pictures = [
            Picture(image["rows"], image["columns"], request["pixels"][image["number"]])
            for image in request["images"]
        ]
        async with room.hold(len(seeds)):
            self.has_begun = True
            # A group stays in one process, because a reward may read all of its environments.
            host = min(hosts, key=lambda one: one.episodes)
            task = Task(
                self._start["row"],
                self._start["context_json"],
                pictures,
                request["sampling"],
                self.requester,
                host,
            )
            host.episodes += len(seeds)
            try:
                episodes = await self._play(task, seeds, asyncio.Semaphore(room.size))
            finally:
                host.episodes -= len(seeds)
        self._announce({"episodes": {"episodes": episodes}})
        self._start = {}

    async def _play(self, task: Task, seeds: list[int], turns: asyncio.Semaphore) -> list[Any]:
        stage = self._stage
        losses = [Losses() for _ in seeds]
        episodes = [Episode(stage, task, *own) for own in zip(seeds, losses, strict=True)]

        async def play(number: int) -> None:
            async with turns:
                await episodes[number].play()
                while not episodes[number].is_over:
                    episodes[number] = Episode(stage, task, seeds[number], losses[number])
                    await episodes[number].play()
            if failure := episodes[number].failure:
                self._report(failure, task.row)

        is_sound = False
        try:
            await asyncio.gather(*map(play, range(len(seeds))))
            grading = Losses()
            while (graded := await self._grade(episodes, task, grading)) is None:
                lost = [n for n, own in enumerate(episodes) if _has_lost_environment(own)]
                for number in lost:
                    episodes[number] = Episode(stage, task, seeds[number], losses[number])
                await asyncio.gather(*map(play, lost))
            contexts, is_sound = graded
        finally:
            for episode in episodes:
                episode.release(is_sound)
        pairs = zip(episodes, contexts, strict=True)
        return [
            episode_message(episode, context, task.row, stage.redactor)
            for episode, context in pairs
        ]

    def _report(self, failure: Failure, row: int) -> None:
        error = error_of(failure, row)
        print(error["summary"], failure.cause.stack, sep="\n", file=sys.stderr)
        self._announce({"episode_failure": error})

    async def _grade(
        self, episodes: list[Episode], task: Task, losses: Losses
    ) -> tuple[list[dict[str, Any]], bool] | None:
        """Runs the rewards that read the environments.

        Returns each episode's context with its grades, and whether no reward has failed. Returns
        None if some episodes have lost their environments, and must be played again.
        """
        stage, is_sound = self._stage, True
        contexts = [context_of(episode, stage.chat) for episode in episodes]
        graded = [(e, c) for e, c in zip(episodes, contexts, strict=True) if e.failure is None]
        progress = {key: self._start[key] for key in ("total_steps", "epochs_per_step")}
        for index, key in stage.description.graders.items() if graded else ():
            responses = {
                "context": task.context,
                "texts": [""] * len(graded),
                "tokens": [[]] * len(graded),
                "episodes": [json.dumps(context) for _, context in graded],
                "progress": progress | {"step": self._start["scored_step"]},
            }
            arguments = {"reward": int(index), "episodes": [episode.id for episode, _ in graded]}
            processes = [episode.process for episode, _ in graded if episode.process]
            try:
                try:
                    for process in processes:
                        process.check()
                    seconds = stage.code.rewards[int(index)]["timeout"]
                    grades = await processes[0].call(
                        "grade", arguments | {"responses": responses}, seconds
                    )
                except ProcessLost as loss:
                    # A reward that has ended the process itself would do so again.
                    if not is_sound:
                        raise CallFailed(str(loss)) from loss
                    losses.forgive(loss)
                    return None
            except CallFailed as cause:
                failed = {"raised": str(cause), "traceback": cause.stack, "late": cause.late}
                grades, is_sound = [failed] * len(graded), False
            for (_, context), grade in zip(graded, grades, strict=True):
                context["grades"][key] = grade
        return contexts, is_sound


def _has_lost_environment(episode: Episode) -> bool:
    return episode.failure is None and episode.process is not None and episode.process.is_lost


class Groups:
    """`spawn` runs a coroutine as a task. `concurrency` is episode.concurrency."""

    def __init__(
        self,
        stage: Stage,
        hosts: list[UserHost],
        rollout: Rollout,
        concurrency: int,
        spawn: Callable[..., asyncio.Task[None]],
    ) -> None:
        self._stage = stage
        self._hosts = hosts
        self._rollout = rollout
        self._spawn = spawn
        self._room = _Room(concurrency)
        self._conversations = itertools.count(1)
        # Several groups have one key if a driver makes the same request twice.
        self._groups: dict[str, list[_Group]] = {}
        self._tasks: dict[_Group, asyncio.Task[None]] = {}

    @property
    def runs_code(self) -> bool:
        return any(host.is_busy for host in self._hosts)

    def start(self, question: int, start: dict[str, Any]) -> None:
        alike = self._groups.setdefault(start["key"], [])
        group = next((own for own in alike if not own.requester.is_heard), None)
        if group is None:
            requester = Requester(self._rollout, next(self._conversations))
            alike.append(group := _Group(self._stage, start, requester))
            self._tasks[group] = self._spawn(group.run(self._room, self._hosts))
        group.claim(question, self._rollout.send)

    def cancel(self, question: int) -> None:
        self._drop(lambda group: group.requester.is_heard and group.question == question)

    def forget_before(self, step: int) -> None:
        def is_spent(group: _Group) -> bool:
            return group.step < step and self._tasks[group].done()

        self._drop(lambda group: is_spent(group) or not group.requester.is_heard)

    def forget_after(self, step: int, version: int) -> None:
        """Prepares for a new driver, whose weights have this version."""
        self._drop(
            lambda group: (
                group.step > step or group.requester.newest_version > version or not group.has_begun
            )
        )
        # The new driver may never ask for some of the groups that hold places in the old room.
        self._room = _Room(self._room.size)

    def _drop(self, is_unwanted: Callable[[_Group], bool]) -> None:
        for group in list(filter(is_unwanted, self._tasks)):
            self._tasks.pop(group).cancel()
        kept = {key: [g for g in own if g in self._tasks] for key, own in self._groups.items()}
        self._groups = {key: own for key, own in kept.items() if own}
