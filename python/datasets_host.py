"""This process loads a data set with the user's own `datasets` package, and saves it as Parquet."""

import importlib.util
import os
import re
import sys
from pathlib import Path

from rankherd._hosts.channel import Channel, InputError

_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "test")


def fetch(name: str, for_training: bool) -> str:
    """Returns the file of `name`, which has the form PATH[:CONFIG[:SPLIT]]."""
    if importlib.util.find_spec("datasets") is None:
        raise InputError(
            f"there is no file {name}, and {sys.executable} has no package datasets to load it by "
            "name; set `interpreter` to a Python that has it"
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    found = re.fullmatch(r"(.*?)(?::([^:/]*)(?::([^/]+))?)?", name)
    assert found is not None
    path, config, split = found.groups()
    try:
        rows = datasets.load_dataset(path, config or None, split=split)
    except Exception as error:
        raise InputError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error
    if split is None:
        wanted = [own for own in (("train",) if for_training else _HELD_OUT_SPLITS) if own in rows]
        if not wanted:
            raise InputError(
                f"{path} has the splits {', '.join(rows)}; name one, as in "
                f"{path}:{config or ''}:{next(iter(rows))}"
            )
        rows = rows[wanted[0]]
    # The fingerprint changes with the data, so a file that exists is up to date.
    file = Path(datasets.config.HF_DATASETS_CACHE, "rankherd", f"{rows._fingerprint}.parquet")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}.partial")
        rows.to_parquet(draft)
        draft.rename(file)
    return str(file.resolve())


if __name__ == "__main__":
    Channel().serve({"fetch": fetch})
