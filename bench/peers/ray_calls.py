"""Ray's side of bench/calls.py. Its clock starts after Python has started and imported Ray."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from echoes import ARRAY_BYTES, FAN_OUT, IN_FLIGHT, Echo, times_a_second
from results import hand_back


def keep_ray_at_home(home: str) -> None:
    """Without this file Ray asks the clouds' metadata services, even with its statistics off."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        # Spares it the check of a token. Nobody else is in its network namespace.
        RAY_AUTH_MODE="disabled",
        # It then uses loopback, and does not look for a route to the outside.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )


def measure(home: str) -> None:
    keep_ray_at_home(home)
    import ray  # It reads the environment as it is imported.

    def start_echoes(count: int) -> list[Any]:
        echoes = [actor.remote() for _ in range(count)]
        ray.get([one.echo.remote(1) for one in echoes])
        return echoes

    start = time.perf_counter()
    # A TPU would have it ask Google's metadata service.
    ray.init(include_dashboard=False, log_to_driver=False, resources={"TPU": 0}, _temp_dir=home)
    actor = ray.remote(num_cpus=0, enable_task_events=False)(Echo)
    (one,) = start_echoes(1)
    figures = {"first_call": time.perf_counter() - start}
    figures["one_at_a_time"] = times_a_second(lambda: ray.get(one.echo.remote(1)))
    figures["pipelined"] = IN_FLIGHT * times_a_second(
        lambda: ray.get([one.echo.remote(1) for _ in range(IN_FLIGHT)])
    )
    array = np.ones(ARRAY_BYTES // 8, np.int64)
    figures["array"] = times_a_second(lambda: ray.get(one.total.remote(array)))
    start = time.perf_counter()
    many = start_echoes(FAN_OUT)
    figures["start_many"] = time.perf_counter() - start
    figures["fan_out"] = times_a_second(lambda: ray.get([one.echo.remote(1) for one in many]))
    ray.shutdown()
    hand_back(versions=f"Ray {ray.__version__}", **figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(folder)
