"""The process in which one of the user's reward functions runs, on the main thread."""

from rankherd.channel import Channel
from rankherd.reward import RewardFunction


class Host:
    _reward: RewardFunction

    def load(self, target: str) -> None:
        self._reward = RewardFunction(target)

    def score(self, response: str, context: str) -> float | None:
        return self._reward.score(response, context)


if __name__ == "__main__":
    host = Host()
    Channel().serve({"load": host.load, "score": host.score})
