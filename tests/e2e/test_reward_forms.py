"""Rewards that were written for verl or TRL are imported and called as they are there."""

import json

import pytest


@pytest.fixture
def rows(product):
    data = product.write("rows.csv", "prompt,answer\nSay 0.,0\nSay 1.,1\nSay 2.5.,2.5\n")
    return [f"data.train={data}", "data.shuffle=false", "steps=1"]


def rewards(product):
    return [sample["reward"] for sample in product.samples()]


def test_samples_share_no_object(product):
    row = {"prompt": [{"role": "user", "content": "Hello"}], "seen": []}
    data = product.write_rows("rows.jsonl", [row] * 3)
    source = """
def score(prompts, completions, seen, **_):
    for prompt, completion, own in zip(prompts, completions, seen):
        prompt.extend(completion)
        own.append(1)
    return [10 * len(prompt) + len(own) for prompt, own in zip(prompts, seen)]
"""
    product.run(f"data.train={data}", product.python_reward(source), "steps=1")
    assert rewards(product) == [21] * 15


def test_an_installed_package_wins_over_the_reward_and_its_neighbours(product, rows):
    for folder in ("installed", "rewards"):
        (product.folder / folder).mkdir()
    product.write("installed/checker.py", "VALUE = 1")
    product.write("installed/tables.py", "VALUE = 20")
    product.write("rewards/tables.py", "VALUE = 300")
    product.write("rewards/helper.py", "import checker\nVALUE = 4000 * checker.VALUE")
    source = """
import checker, helper, tables
from .tables import VALUE
def score(a, b, c): return checker.VALUE + tables.VALUE + VALUE + helper.VALUE
"""
    product.write("rewards/checker.py", source)
    job = [*rows, f"env.PYTHONPATH={product.folder}/installed"]
    product.run(*job, "reward=[{python: 'rewards/checker.py:score'}]")
    assert rewards(product) == [4321] * 15


def test_a_reward_can_hand_its_functions_to_a_new_process(product, rows):
    source = """
import multiprocessing
def lengths(texts): return list(map(len, texts))
def score(completions, **_):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(lengths, [completions])
"""
    product.run(*rows, product.python_reward(source))
    assert rewards(product) == [len(sample["response"]) for sample in product.samples()]


def test_a_reward_may_be_in_an_installed_module(product, rows):
    (product.folder / "installed/library").mkdir(parents=True)
    product.write("installed/library/rewards.py", "def score(a, b, c): return 6")
    reward = "reward=[{python: 'library.rewards:score'}]"
    assert "Set `interpreter`" in product.run(*rows, reward, status=2).stderr
    product.run(*rows, reward, f"env.PYTHONPATH={product.folder}/installed")
    assert rewards(product) == [6] * 15


@pytest.mark.parametrize(
    "source",
    [
        "def score(model_output, ground_truth): return len(model_output) + float(ground_truth)",
        "def score(gold, answer): return len(answer) + float(gold)",
        "def score(response, answer, gain=1, extra_info=None): "
        "return gain * len(response) + float(answer) + len(extra_info) - 2",
    ],
)
def test_a_function_of_a_response_and_an_answer_gets_each_by_its_name(product, rows, source):
    product.run(*rows, product.python_reward(source))
    answers = [0, 1, 2.5]
    assert rewards(product) == [len(s["response"]) + answers[s["row"]] for s in product.samples()]


@pytest.mark.parametrize(
    "names", ["a, b, gain=0.1", "prompt, answer", "solution, answer", "answer, expected_output"]
)
def test_two_parameters_that_could_be_mistaken_are_refused(product, rows, names):
    reward = product.python_reward(f"def score({names}): return 1")
    assert "a reward takes (data_source" in product.run(*rows, reward, status=2).stderr


def test_a_csv_answer_is_text_for_verls_form_and_a_number_for_trls(product, rows):
    source = """
def as_text(solution_str, ground_truth):
    return ("1" == ground_truth) + (ground_truth.strip() in "It is 2.5")
def as_number(solution_str, ground_truth): return 10 * (1 == ground_truth or ground_truth == 2.5)
def in_trl(completions, answer, **_): return [100 * a for a in answer]
"""
    product.write("three.py", source)
    terms = [{"python": f"three.py:{name}"} for name in ("as_text", "as_number", "in_trl")]
    product.run(*rows, f"reward={json.dumps(terms)}")
    assert rewards(product)[::5] == [0, 111, 261]


def test_trainer_state_and_log_metric_have_trls_values(product, rows):
    source = """
def score(completions, trainer_state, log_metric, **_):
    for value in range(4):
        log_metric("count", value)
    return [trainer_state.epoch + 10 * trainer_state.num_train_epochs] * len(completions)
"""
    product.run(*rows, product.python_reward(source), "steps=4", "data.prompts_per_step=1")
    means = [step["critic/rewards/mean"] for step in product.metrics()]
    assert means == pytest.approx([20, 20 + 1 / 3, 20 + 2 / 3, 21])
    assert product.metrics()[0]["rewards/score/count/mean"] == 1.5


def test_kwargs_arrive_as_they_were_written(product, rows):
    given = {"z": 2.0, "a": [2, 2**60 + 1, "3", None], "m": {"y": True, "b": 1e-7}}
    source = f"def score(a, b, c, **given): return repr(given) == {repr(given)!r}"
    source = source.replace("a, b, c", "data_source, solution_str, ground_truth, extra_info")
    product.run(*rows, product.python_reward(source, f"kwargs: {json.dumps(given)}"))
    assert rewards(product) == [1] * 15


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_column_that_a_reward_declares_is_missed_before_the_first_step(product, split):
    whole = product.write_rows("whole.jsonl", [{"prompt": "a", "Solution": "b"}] * 3)
    lacking = product.write_rows("lacking.jsonl", [{"prompt": "a", "answer": "b"}] * 3)
    reward = product.python_reward("def score(completions, solution, level=0, **_): pass")
    job = [f"data.train={whole}", f"data.validation={whole}", f"data.{split}={lacking}", reward]
    refused = product.run(*job, status=2)
    assert f"wants a column 'solution', and data.{split} has answer" in refused.stderr
    assert not product.out.exists()


def test_validation_data_without_the_answers_that_training_has_is_refused(product, rows):
    lacking = product.write_rows("lacking.jsonl", [{"prompt": "a", "solution": "b"}])
    reward = product.python_reward("def score(source, text, truth): return text == truth")
    refused = product.run(*rows, f"data.validation={lacking}", reward, status=2)
    assert "reads the answer, which data.train has and data.validation lacks" in refused.stderr


@pytest.mark.parametrize(("options", "at_once"), [("", 15), ("concurrency: 4", 4)])
def test_an_async_reward_has_many_groups_under_way_up_to_its_concurrency(
    product, rows, options, at_once
):
    source = f"""
import asyncio
running = 0
crowded = asyncio.Event()
async def score(a, b, c):
    global running
    running += 1
    if running == {at_once}:
        crowded.set()
    await crowded.wait()
    await asyncio.sleep(0.02)
    running -= 1
    return running + 1
"""
    product.run(*rows, product.python_reward(source, options), "steps=1")
    assert max(rewards(product)) == at_once
