"""The tools and the environment that the model in tests/fixtures/agent knows how to call."""

import asyncio
import time


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: A factor.
        b: A factor.
    """
    return a * b


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


async def look_up(key: str) -> dict:
    """Looks up.

    Args:
        key: A key.
    """
    await asyncio.sleep(0.01 if key == "a" else 0)
    return {key: "é"}


def wait() -> str:
    """Waits."""
    time.sleep(1)
    return "ok"


class Counter:
    def reset(self, start, **_):
        self.count = start
        return " Go."

    def add(self) -> int:
        """Counts."""
        self.count += 1
        return self.count

    def get_reward(self):
        return self.count
