"""Jobs that generate the next batch while this one trains."""

import pytest
from product import ENDLESS, full, labels

STALE = ["rollout.max_staleness=1", "placement=separate", "data.shuffle=false", "grpo.kl_coef=0"]
LENGTH = "def score(source, text, truth): return len(text)"


def assert_no_prompt_was_skipped(product, steps):
    samples = product.samples()[::5]
    assert [(s["step"], s["row"]) for s in samples] == [
        (n // 3 + 1, n % 81) for n in range(3 * steps)
    ]


def test_samples_are_one_step_old_and_the_same_in_every_run(product):
    def samples(name, *overrides):
        product.out = product.folder / name
        product.run(*STALE, product.python_reward(LENGTH), "steps=4", *overrides)
        return product.samples()

    first = samples("first")
    assert [sample["weight_version"] for sample in first[::15]] == [0, 0, 1, 2]
    metrics = product.metrics()
    assert [step["training/updates_behind"] for step in metrics] == [0, 1, 1, 1]
    assert samples("second", "reward.0.workers=3") == first


def test_a_save_with_a_batch_under_way_skips_no_prompt(product):
    run = product.start_endless_run(*STALE)
    run.terminate()
    product.finish(run, status=75)
    steps = len(product.metrics()) + 2
    product.run(*STALE, f"steps={steps}", "--resume")
    assert_no_prompt_was_skipped(product, steps)


@pytest.mark.parametrize(
    "drill", ["crash:policy/0@4", full("crash:rollout/0@4"), "crash:driver/0@4"]
)
def test_a_recovery_skips_no_prompt(product, drill):
    job = [*STALE, product.python_reward(LENGTH), "steps=6", "checkpoint.every=2"]
    product.run(*job, "recovery.max_restarts=1", f"--inject={drill}")
    assert "recovery" in product.only_error()
    assert_no_prompt_was_skipped(product, 6)


@pytest.mark.parametrize(
    ("drill", "kind"),
    [
        ("hang:rollout/1", "WORKER_HUNG"),
        full("hang:policy/1", "WORKER_HUNG"),
        full("skip_collective:policy/1", "COLLECTIVE_MISMATCH"),
    ],
)
def test_a_rank_is_named_while_the_driver_looks_after_two_roles(product, drill, kind):
    job = [*STALE, ENDLESS, product.python_reward(LENGTH), "timeouts.progress=2s"]
    product.run(
        *job, "policy.parallel.dp=3", "rollout.parallel.dp=2", f"--inject={drill}@2", status=1
    )
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == (kind, {drill.partition(":")[2]})
