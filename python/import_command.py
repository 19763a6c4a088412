"""This script is `rankherd import`. Its arguments are the framework's name and its settings."""

import re
import sys

import yaml

from rankherd._hosts.channel import InputError
from rankherd._import import arguments, trl, verl

_INVALID = 2


def _printable(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _import(framework: str, words: list[str]) -> None:
    given = (arguments.hydra_settings if framework == "verl" else arguments.flag_settings)(words)
    if not given:
        raise InputError(f"there are no settings of {framework} in the arguments")
    variable = re.compile(r"\$(\{(?!env:)|$)")
    open_ended = [key for key, value in given.items() if variable.search(str(value))]
    given = {key: value for key, value in given.items() if key not in open_ended}
    theirs = verl if framework == "verl" else trl
    translation = theirs.translate(given)
    needless = translation.finish(theirs.NEEDLESS)
    lines = [f"not carried over: {key}=…: it refers to a variable" for key in open_ended]
    lines += [f"not carried over: {line}" for line in translation.lost]
    job = translation.job
    required = {
        "model": job.get("model"),
        "data.train": job["data"].get("train"),
        "reward": job.get("reward"),
    }
    lines += [
        f"missing: set `{key}` in the job file" for key, value in required.items() if not value
    ]
    lines += [f"note: {line}" for line in translation.notes]
    if needless:
        lines.append(f"not needed, since they do not change the result: {', '.join(needless)}")
    lines = list(map(_printable, lines))
    first = {
        key: job[key] for key in ("name", "model", "algorithm", "steps", "epochs") if key in job
    }
    print(f"# This job was imported from {framework}.", *(f"# {line}" for line in lines), sep="\n")
    print(yaml.safe_dump(first | job, sort_keys=False, width=100), end="")
    print(*lines, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    try:
        _import(sys.argv[1], sys.argv[2:])
    except InputError as error:
        print(f"rankherd: {_printable(str(error))}", file=sys.stderr)
        sys.exit(_INVALID)
