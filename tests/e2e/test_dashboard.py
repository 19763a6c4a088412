"""The dashboard in a real browser, and /metrics under Prometheus's own checker."""

import json
import shutil
import subprocess

import pytest
from agent_jobs import THREE_TIMES_FOUR, write_agent_job, write_multiply
from browser import chromium
from product import ENDLESS, FIXTURES, TOKEN, Cluster, fetch, tool, wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
NOISY_REWARD = f"def score(source, text, truth): return print({MARKUP!r}, flush=True) or len(text)"


@pytest.fixture
def browser(monkeypatch):
    with chromium(monkeypatch) as browser:
        yield browser


def model_that_writes_markup(folder):
    """Its tokenizer decodes each of the letters a to m as MARKUP."""
    model = shutil.copytree(FIXTURES / "llama", folder / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    replace = {"type": "Replace", "pattern": {"Regex": "[a-m]"}, "content": MARKUP}
    tokenizer["decoder"] = {"type": "Sequence", "decoders": [tokenizer["decoder"], replace]}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


@pytest.mark.slow
def test_the_link_of_run_shows_a_live_job_and_its_markup_as_text(product, browser):
    model = model_that_writes_markup(product.folder)
    layout = [f"model={model}", f"name={MARKUP}", "policy.parallel.dp=2", ENDLESS]
    run = product.start(
        "run", product.job, *layout, product.python_reward(NOISY_REWARD), stderr=subprocess.DEVNULL
    )
    link = next(line for line in run.stdout if line.startswith("dashboard")).split()[1]
    browser.driver.get(link)
    wait_for(lambda: len(browser.texts(".plot polyline")) == 4)
    assert "key=" not in browser.driver.current_url
    assert browser.texts(".figure h2") == ["reward", "KL", "response length", "tokens/s"]
    assert browser.texts(".role") == ["policy", "reference", "rollout", "driver", "reward"]
    assert len(browser.texts(".bands .cell")) == 8
    assert all(
        phase in browser.text(".timeline + .legend") for phase in ("generate", "train", "sync")
    )
    step = browser.text(".steps .value")
    wait_for(lambda: browser.text(".steps .value") != step)
    wait_for(lambda: browser.texts(".bands .working"))

    assert browser.text("h1") == MARKUP
    wait_for(lambda: MARKUP in browser.text(".response"))
    browser.find("[data-actor='reward/0']").click()
    wait_for(lambda: MARKUP in browser.text(".log"))
    assert browser.texts("main img, main b") == []
    browser.photograph("live")

    browser.find("#crumb a").click()
    wait_for(lambda: browser.texts("td.name a") == [MARKUP])
    wait_for(lambda: "Memory" in browser.text(".node"))
    assert browser.texts("main img, td b") == []
    assert browser.complaints() == []


def test_an_episode_shows_which_of_its_parts_were_sampled(product, browser):
    write_agent_job(product, [THREE_TIMES_FOUR], write_multiply(product, f"return {MARKUP!r}"))
    run = product.start("run", product.job, ENDLESS, "log={}", stderr=subprocess.DEVNULL)
    browser.driver.get(next(line for line in run.stdout if line.startswith("dashboard")).split()[1])
    wait_for(lambda: any(MARKUP in text for text in browser.texts(".response .read")))
    assert "multiply" in browser.text(".response .sampled")
    assert not any(MARKUP in text for text in browser.texts(".response .sampled"))
    assert "turns" in browser.texts(".figure h2") and browser.texts("main img, main b") == []
    browser.photograph("episodes")


@pytest.mark.slow
def test_a_failed_job_shows_its_culprit_who_waited_and_the_stack(product, browser):
    cluster = Cluster(product, slots=2)
    job = cluster.submit("policy.parallel.dp=4", "timeouts.progress=3s", "--inject=hang:policy/2@3")
    browser.driver.get(product.call("dashboard", job).stdout.strip())
    wait_for(lambda: browser.text(".kind") == "WORKER_HUNG")
    assert browser.find(".bands .failed").get_attribute("data-actor") == "policy/2"
    assert len(browser.texts(".bands .failed")) == 1
    assert browser.texts(".node-name.blamed") == ["n1"]
    waiters, place, awaited = browser.texts(".waits > *")[:3]
    assert (waiters, awaited) == ("policy/0-1,3", "policy/2")
    assert place.startswith("all_reduce")
    assert "TrainedActor::Backward" in browser.text(".trace")
    wait_for(lambda: "policy/2 is ready" in browser.text(".log"))
    browser.photograph("failed")

    def brightness():
        colour = browser.find("body").value_of_css_property("background-color")
        return int(colour.partition("(")[2].partition(",")[0])

    browser.prefer("dark")
    assert brightness() < 50
    browser.find("#theme").click()
    assert brightness() > 200
    assert browser.complaints() == []


@pytest.mark.slow
def test_a_recovery_shows_with_its_cost(cluster, product, browser):
    recovers = ["policy.parallel.dp=2", "recovery.max_restarts=1"]
    job = cluster.submit(*recovers, "--inject=crash:policy/1@2")
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    browser.driver.get(product.call("dashboard", job).stdout.strip())
    (incident,) = wait_for(lambda: browser.texts(".incident"))
    assert "policy/1 on n1" in incident
    assert "from the snapshot, with 0 steps to do again" in incident
    browser.photograph("recovered")
    assert browser.complaints() == []


@pytest.mark.slow
def test_the_page_asks_for_a_key_and_says_when_its_controller_is_gone(cluster, browser):
    browser.driver.get(cluster.dashboard)
    wait_for(lambda: browser.texts(".sign-in"))
    browser.find("input").send_keys("wrong\n")
    wait_for(lambda: browser.texts(".refused"))
    browser.find("input").send_keys(TOKEN + "\n")
    wait_for(lambda: browser.texts(".node b") == ["n0", "n1"])
    cluster.kill_controller()
    wait_for(lambda: "no answer" in browser.text("#link"))


@pytest.mark.slow
def test_1024_ranks_fit_one_screen(product, browser):
    cluster = Cluster(product, agents=[])
    cluster.start_simulated_nodes(nodes=160, slots=8)
    job = cluster.submit("policy.parallel.dp=1024", "device=cuda", "timeouts.node=1h")
    browser.driver.get(product.call("dashboard", job).stdout.strip())
    wait_for(lambda: len(browser.texts(".bands .cell")) == 3 * 1024 + 1)
    assert len(browser.texts(".node-name")) == 128
    assert browser.find(".bands").size["height"] < 700
    assert browser.find(".bands .cell").size["width"] >= 8
    assert browser.driver.execute_script("return document.body.scrollWidth") <= 1440
    browser.photograph("large")
    browser.find("#crumb a").click()
    wait_for(lambda: len(browser.texts(".node-map .cell")) == 160)
    browser.photograph("large-cluster")
    assert browser.complaints() == []


def test_promtool_accepts_the_metrics(cluster, product):
    promtool = tool("promtool")
    cluster.await_end(cluster.submit("--inject=crash:driver/0@1", out=product.folder / "failed"))
    job = cluster.submit_endless("name='a \"name\" \\ with } marks'")
    metrics = fetch(cluster.dashboard + "/metrics")[1]
    subprocess.run([promtool, "check", "metrics"], input=metrics, text=True, check=True)
    for line in [
        'nodes{state="READY"} 2',
        'node_free_slots{node="n0"} 0',
        'failed_jobs{kind="WORKER_CRASHED"} 1',
        f'job_curve{{job_id="{job}"',
    ]:
        assert f"\nrankherd_{line}" in metrics


def test_a_rank_is_shown_with_its_place_along_each_axis(product, browser):
    layout = [f"model={FIXTURES / 'qwen3_moe'}", "policy.parallel={dp: 2, pp: 2, ep: 2}", ENDLESS]
    run = product.start("run", product.job, *layout, stderr=subprocess.DEVNULL)
    browser.driver.get(next(line for line in run.stdout if line.startswith("dashboard")).split()[1])
    wait_for(lambda: len(browser.texts(".bands .cell")) == 14)
    assert browser.texts(".meshes > span") == [
        "policy dp 2 x pp 2, ep 2",
        "reference dp 2 x pp 2, ep 2",
        "rollout dp 4",
    ]
    browser.point_at("[data-actor='policy/2']")
    assert "pp 1 · dp 0 · ep 0" in browser.text("#tip")
    browser.photograph("axes")
