"""`rankherd dashboard DIR`: its routes on odd folders, and its pages in a real browser."""

import json
import os
import random
import shutil
from urllib.parse import urlencode

import pytest
from browser import chromium
from product import Cluster, fetch, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
NOISY_REWARD = """
def score(solution_str):
    print("x" * 2000, solution_str.encode(), flush=True)
    return len(solution_str)
"""


def serve(product, *folders):
    link = product.start("dashboard", *folders).stdout.readline().strip()

    def get(route, status=200, **query):
        code, body = fetch(f"{link.partition('#')[0]}api/{route}?{urlencode(query)}")
        assert code == status, body
        return json.loads(body) if status == 200 else body

    return link, get


def write_damaged(path, lines, chance):
    """Returns the lines that are whole."""
    texts = [
        json.dumps(line, separators=chance.choice([(",", ":"), (", ", ": ")])) for line in lines
    ]
    cut = set(chance.sample(range(len(lines)), len(lines) // 10))
    pieces = [
        chance.choice([text[:30], "\0" * 40_000, ""]) if i in cut else text
        for i, text in enumerate(texts)
    ]
    path.write_text(chance.choice(["\n", "\r\n"]).join([*pieces, '{"step":999,"reward":1']))
    return [line for i, line in enumerate(lines) if i not in cut]


@pytest.mark.parametrize("seed", range(3))
def test_random_queries_of_damaged_files_find_every_whole_line(product, seed):
    chance = random.Random(seed)
    (run := product.folder / "run").mkdir()
    samples = [
        {
            "step": step,
            "row": chance.randrange(4),
            "source": chance.choice(["a", "ab"]),
            "reward": chance.choice([None, 0, 0.5, -2]),
            "prompt": '"reward":7,' * chance.choice([1, 9000]),
        }
        for step in sorted(chance.choices(range(30), k=120))
    ]
    samples = write_damaged(run / "samples.jsonl", samples, chance)
    metrics = [
        {"step": n, "pad": "x" * chance.randrange(400), "a/b": n, "b": None} for n in range(1, 200)
    ]
    metrics = write_damaged(run / "metrics.jsonl", metrics, chance)
    _, get = serve(product, "run")
    assert get("runs")[0]["step"] == metrics[-1]["step"]
    curves = get("runs/curves", run="run", metrics="a/b\nb\nabsent")
    assert curves == {"a/b": [[m["step"]] * 2 for m in metrics], "b": [], "absent": []}
    first = [m["step"] for m in metrics if m["step"] <= 10]
    assert get("runs/curves", run="run", metrics="a/b", stride=10)["a/b"][0] == [
        first[-1],
        sum(first) / len(first),
    ]
    for _ in range(30):
        filters = {"step": chance.randrange(31), "row": chance.randrange(4), "source": "a"}
        filters = {key: value for key, value in filters.items() if chance.random() < 0.4}
        expected = [sample for sample in samples if filters.items() <= sample.items()]
        if chance.random() < 0.3:
            filters["min_reward"] = 0
            expected = [sample for sample in expected if sample["reward"] in (0, 0.5)]
        order, skip = chance.choice(["", "best", "worst"]), chance.randrange(3)
        sign = {"": 0, "best": -1, "worst": 1}[order]
        expected.sort(
            key=lambda sample: sign * (-9 if sample["reward"] is None else sample["reward"])
        )
        found = get("runs/samples", run="run", order=order, skip=skip, limit=4, **filters)
        assert found == {"total": len(expected), "samples": expected[skip : skip + 4]}


def test_no_route_reads_outside_the_folders_or_shows_a_secret(product):
    for name in ("runs/linked", "runs/odd", "private"):
        (product.folder / name).mkdir(parents=True)
        product.write(f"{name}/run.json", "{}")
    for name in ("metrics.jsonl", "samples.jsonl", "job.yaml"):
        outside = product.write(f"private/{name}", '{"step": 1, "hidden": 1}\n')
        (product.folder / "runs/linked" / name).symlink_to(outside)
    (product.folder / "runs/whole").symlink_to(product.folder / "private")
    os.mkfifo(product.folder / "runs/odd/metrics.jsonl")
    product.write(
        "runs/odd/samples.jsonl", '{"step":1,"deep":' + "[" * 100_000 + "]" * 100_000 + "}\n"
    )
    product.write("runs/odd/job.yaml", "env: {HF_TOKEN: hidden}\nseed: 3")
    link, get = serve(product, "runs")
    assert [(run["id"], run["settings"], run["latest"]) for run in get("runs")] == [
        ("runs/linked", {}, {}),
        ("runs/odd", {"seed": "3"}, {}),
    ]
    assert get("runs/samples", run="runs/linked")["total"] == 0
    assert get("runs/samples", run="runs/odd")["total"] == 1
    for run in ("private", "runs/whole", "runs/odd/../../private", product.folder / "private"):
        get("runs/samples", 404, run=run)
    assert "from 1 to 200" in get("runs/samples", 400, run="runs/odd", limit=1000)
    assert fetch(link.partition("#")[0] + "api/runs", key="wrong")[0] == 401
    assert "--insecure" in product.call("dashboard", "runs", "--listen=0.0.0.0:0", status=2).stderr


@pytest.mark.slow
def test_a_browser_compares_five_runs_and_follows_a_prompt(product, monkeypatch):
    rows = [{"prompt": f"{MARKUP} {n}", "answer": MARKUP, "data_source": MARKUP} for n in range(3)]
    data = product.write_rows("rows.jsonl", rows)
    product.out = product.folder / "runs/0"
    product.run(
        f"data.train={data}", f"data.validation={data}", "validation.every=1", f"name={MARKUP}"
    )
    for n in range(1, 5):
        copy = shutil.copytree(product.out, product.folder / f"runs/{n}")
        (copy / "job.yaml").write_text(
            (copy / "job.yaml").read_text().replace("lr: 0.001", f"lr: 0.00{n + 1}")
        )
        lines = [line | {"critic/rewards/mean": n + 0.5} for line in product.metrics()]
        product.write_rows(
            copy / "metrics.jsonl", [*lines, {}] if n < 4 else [{"step": 1, "own": 2}, {}]
        )
    link, _ = serve(product, "runs")
    with chromium(monkeypatch) as browser:
        browser.driver.get(link)
        wait_for(lambda: len(browser.texts(".overlay canvas")) == 8)
        assert browser.texts(".runs .chip") == [f"optimizer.lr=0.00{n}" for n in range(1, 6)]
        browser.hover(".overlay .canvas")
        tips = wait_for(lambda: browser.texts("#tip div"))
        assert tips[:3] == ["3.5 runs/3", "2.5 runs/2", "1.5 runs/1"] and len(tips) == 4
        browser.find("[aria-label='Draw runs/3']").click()
        browser.choose("[aria-label='Add a metric']", "own")
        wait_for(lambda: browser.texts(".overlay h2")[0] == "own")
        browser.hover(".overlay + .overlay .canvas")
        wait_for(lambda: browser.texts("#tip div")[:1] == ["2.5 runs/2"])

        browser.find("td.name a").click()
        wait_for(lambda: browser.text(".total") == "1 to 15 of 15 samples")
        assert browser.text("h1") == MARKUP and MARKUP in browser.text(".sample .prompt")
        assert f"{MARKUP}/pass@1" in browser.text(".validation")
        assert "optimizer.lr0.001" in browser.text(".settings")
        browser.find(".follow").click()
        wait_for(lambda: len({facts[:6] for facts in browser.texts(".sample .id")}) == 3)
        assert len(set(browser.texts(".follow"))) == 1
        browser.choose("[name=validation]", "1")
        wait_for(lambda: browser.text(".total") == "1 to 3 of 3 samples")
        assert browser.texts("main img, main b") == [] and browser.complaints() == []
        browser.photograph("run")


def test_a_controller_tells_the_jobs_of_a_sweep_apart_and_tails_their_logs(product):
    cluster = Cluster(product, agents=["n0"])
    noisy = product.python_reward(NOISY_REWARD)
    jobs = [
        cluster.submit(noisy, f"optimizer.lr=0.00{n}", out=product.folder / f"lr{n}")
        for n in (1, 2)
    ]
    ended = list(map(cluster.await_end, jobs))
    assert [job["differing_settings"] for job in ended] == [
        {"optimizer.lr": f"0.00{n}"} for n in (1, 2)
    ]
    product.out = product.folder / "lr2"
    reward = product.metrics()[-1]["critic/rewards/mean"]
    row = product.call("status").stdout.splitlines()[-1]
    assert all(
        part in row for part in (f"reward {reward:.3g}", str(product.out), "optimizer.lr=0.002")
    )
    samples = fetch(f"{cluster.dashboard}/api/runs/samples?run={jobs[1]}&step=3")[1]
    assert json.loads(samples)["total"] == 15
    whole = product.call("logs", jobs[1], "--actor=reward/0").stdout.splitlines()
    for count in (0, 1, 30, 1000):
        tail = product.call("logs", jobs[1], "--actor=reward/0", f"--tail={count}").stdout
        assert tail.splitlines() == whole[max(0, len(whole) - count) :]
