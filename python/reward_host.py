"""This process runs one of the user's reward functions, on its main thread."""

import json
import sys
from typing import Any

from rankherd._hosts.channel import Channel, InputError

_OLDEST_PYTHON = (3, 10)


class Host:
    def load(self, target: str, kwargs: str) -> dict[str, Any]:
        if sys.version_info < _OLDEST_PYTHON:
            raise InputError(f"interpreter: {sys.executable} is older than Python 3.10")
        from rankherd._hosts.reward import RewardFunction

        self._reward = RewardFunction(target, json.loads(kwargs))
        return {
            "takes_groups": self._reward.takes_groups,
            "is_async": self._reward.is_async,
            "columns_needed": self._reward.columns_needed,
        }

    def score(self, **call: Any) -> dict[str, list[dict[str, Any]]]:
        return self._reward.score(**call)


if __name__ == "__main__":
    host = Host()
    Channel().serve({"load": host.load, "score": host.score})
elif __name__ == "__mp_main__":
    # This is a child that multiprocessing has spawned, which goes on to import the reward.
    from rankherd._hosts.pinned_imports import pin_imports

    pin_imports()
