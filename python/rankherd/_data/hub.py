"""This module downloads a model from the Hugging Face hub into the standard cache."""

import io
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm import tqdm

from rankherd._hosts.channel import InputError

_WORTH_REPORTING = 10_000_000
# A mirror or a proxy answers with one of these HTTP statuses for a model that it does not have.
_NOT_FOUND_STATUSES = (401, 403, 404)
_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    _INDEX,
]


def _progress_bars(name: str, report: Callable[[str], None]) -> Any:
    """Returns a tqdm class that draws nothing, and reports the bytes downloaded once a second."""
    lock = threading.Lock()
    last_report = 0.0

    class Reporting(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": False, "file": io.StringIO()})

        def display(self, *_args: Any, **_kwargs: Any) -> None:
            nonlocal last_report
            if self.unit != "B" or not self.n or (self.total or 0) < _WORTH_REPORTING:
                return
            with lock:
                if time.monotonic() - last_report >= 1:
                    last_report = time.monotonic()
                    report(f"downloading {name}: {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")

    return Reporting


def _not_found(name: str, revision: str) -> InputError:
    if revision:
        return InputError(
            f"model: huggingface.co has no revision '{revision}' of {name}, or no such model; "
            "a private one needs HF_TOKEN"
        )
    return InputError(
        f"model: '{name}' is neither a folder nor a model on huggingface.co. A folder counts from "
        "the job file, or in an override from the current directory; a private model needs HF_TOKEN"
    )


def _snapshot(name: str, revision: str, files: list[str], report: Callable[[str], None]) -> Path:
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=files,
                tqdm_class=_progress_bars(name, report),
            )
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f"model: {name} is gated; accept its terms on huggingface.co and set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"model: {name} has no revision '{revision}' on huggingface.co") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _not_found(name, revision) from error
    except Exception as error:
        response = getattr(error.__cause__ or error, "response", None)
        if getattr(response, "status_code", None) in _NOT_FOUND_STATUSES:
            raise _not_found(name, revision) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"model: '{name}' is not a folder, and downloading it failed: {cause}"
        ) from error


def download(name: str, revision: str, weights: bool, report: Callable[[str], None]) -> str:
    """Downloads a model's config, its tokenizer and optionally its weights, and returns the folder.

    `name` may end in @REVISION. If `revision` is not empty, it takes precedence over that suffix.
    """
    name, _, written = name.partition("@")
    folder = _snapshot(name, revision or written, _DESCRIPTIONS, report)
    if weights:
        # The weight files are listed by name, because some repositories hold extra copies of them.
        files = {"model.safetensors"}
        if (folder / _INDEX).exists():
            files.update(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        _snapshot(name, folder.name, sorted(files), report)
    return str(folder)
