"""What a run leaves, to be compared with what another leaves."""

from product import read_lines


def finished_steps(product):
    metrics = product.out / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def newest_checkpoint(folder):
    names = (path.name.removeprefix("step-") for path in folder.glob("checkpoints/step-*"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def weights(folder):
    files = sorted(folder.glob("model*.safetensors"))
    assert files
    return b"".join(path.read_bytes() for path in files)


def outcome(folder):
    """All of a run that does not depend on time."""
    metrics = [
        {key: x for key, x in step.items() if not key.startswith(("timing_s/", "perf/"))}
        for step in read_lines(folder / "metrics.jsonl")
    ]
    return metrics, (folder / "samples.jsonl").read_text(), weights(folder / "model")


def undisturbed(product, *arguments):
    folder = product.folder / "undisturbed"
    product.call("run", product.job, *arguments, "checkpoint.every=0", "--out", folder)
    assert not (folder / "checkpoints").exists()
    return outcome(folder)
