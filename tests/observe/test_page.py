"""The page, in headless Chromium. Screenshots are left in target/screenshots."""

import contextlib
import json
import math
import os
import random
import shutil
import socket
import subprocess
import time

import pytest
from conftest import ROOT, TROUPE, address_of, finish, log, until
from selenium import webdriver

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = "<img src=x onerror=alert(1)>'\"><script>alert(2)<!--{{7*7}}&amp;"


@pytest.fixture(scope="module")
def chromium():
    # Selenium would download whichever of these it was not given.
    program, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver_program, "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        # Its sandbox refuses to start as root.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        yield driver


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, address):
        self.driver.get("about:blank")
        self.driver.get_log("browser")
        self.resize(1280, 900)
        self.driver.get(address)
        # A script's error, or anything that the page's policy had to block, would show here.
        assert self.driver.get_log("browser") == []

    def report(self, run):
        subprocess.run([TROUPE, "report", run], check=True, stdout=subprocess.DEVNULL)
        self.open((run / "report.html").as_uri())

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def texts(self, selector):
        every = "[...document.querySelectorAll(arguments[0])]"
        return self.evaluate(f"{every}.map(x => x.innerText)", selector)

    def text(self, selector):
        return " ".join(" ".join(self.texts(selector)).split())

    def hover(self, selector, across=0.5):
        """What the page shows with the pointer so far across the element."""
        element = "document.querySelector(arguments[0])"
        self.evaluate(f"{element}.scrollIntoView({{block: 'center'}})", selector)
        box = self.evaluate(f"{element}.getBoundingClientRect()", selector)
        at = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        self.driver.execute_cdp_cmd(
            "Input.dispatchMouseEvent", {"type": "mouseMoved", **at}
        )
        return until(lambda: self.text(".tip"))

    def resize(self, width, height):
        size = {
            "width": width,
            "height": height,
            "deviceScaleFactor": 1,
            "mobile": False,
        }
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def photograph(self, name):
        """In light, in dark and narrow; in none may the page scroll sideways."""
        folder = ROOT / "target/screenshots"
        folder.mkdir(parents=True, exist_ok=True)
        self.evaluate("document.documentElement.dispatchEvent(new Event('mouseleave'))")
        for scheme, width in [("dark", 1280), ("light", 380), ("light", 1280)]:
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            self.driver.execute_cdp_cmd(
                "Emulation.setEmulatedMedia", {"features": features}
            )
            self.resize(width, 900)
            self.resize(width, self.evaluate("document.body.offsetHeight") + 1)
            assert self.evaluate("document.documentElement.scrollWidth") <= width
            self.driver.save_screenshot(folder / f"{name}-{scheme}-{width}.png")


@pytest.fixture
def browser(chromium):
    return Browser(chromium)


def write_log(path, lines, end=""):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines) + end)


def step_line(step, **changes):
    noise = random.Random(step).gauss
    return {
        "step": step,
        "loss": 2.5 + 8 / (1 + step / 900) ** 0.7 + noise(0, 0.05),
        "grad_norm": 0.3 + abs(noise(0, 0.1)),
        "lr": 6e-4 * min(step / 2000, math.cos(step / 1e5) ** 2),
        "step_seconds": 0.4 + abs(noise(0, 0.01)),
        "skipped": False,
        "rows": 64,
        "tokens": 65536,
    } | changes


def status(stages, **changes):
    memory = dict.fromkeys(["weights", "gradients", "optimizer", "workspace"], 1 << 30)
    return {
        "step": 100_000,
        "total_steps": 150_000,
        "state": "running",
        "updated": time.time(),
        "rows_per_second": 160,
        "tokens_per_second": 163_840,
        "seconds_left": 20_000,
        "idle_share": 0.4,
        "flops_per_second": 4e14,
        "utilisation": 0.41,
        "bottleneck": "stage 1 is the slowest; try `pipeline.measure`",
        "stages": [
            {
                "device": f"cuda:{stage}",
                "starts_at": f"model.layers.{stage}",
                "busy_share": 0.9 if stage == 1 else 0.55,
                "memory_bytes": memory | {"activations": (stages - stage) << 27},
            }
            for stage in range(stages)
        ],
        "timeline": [
            {
                "stage": stage,
                "kind": kind,
                "micro_batch": batch,
                "chunk": stage,
                "start_seconds": start / 1000,
                "end_seconds": (start + length) / 1000,
            }
            for stage in range(stages)
            for batch in range(16)
            for kind, start, length in [
                ("forward", stage + batch, 1),
                ("backward", 3 * stages + 13 + 2 * (batch - stage), 2),
            ]
        ],
    } | changes


def test_a_run_of_ten_steps_shows_its_own_figures(tmp_path, train, browser):
    finish(train(tmp_path, "train.steps=10", "train.eval_every=5"))
    browser.report(tmp_path)
    assert browser.text("header").endswith("finished step 10 of 10")
    titles = ["Loss", "Accuracy", "Throughput", "Learning rate", "Gradient norm"]
    assert browser.texts("#charts h2") == titles
    assert len(browser.texts(".stage")) == len(browser.texts(".track")) == 2
    loss = log(tmp_path / "metrics.jsonl")[3]["loss"]
    assert f"training, step 4 {loss:#.4g}" in browser.hover(".plot", 3 / 9)
    assert browser.evaluate("performance.getEntriesByType('resource')") == []
    browser.photograph("10-steps")


def test_100000_steps_on_64_stages_stay_small_and_keep_their_spike(tmp_path, browser):
    odd = {
        50_000: {"loss": 9.75},
        70_000: {"loss": None, "grad_norm": None, "skipped": True},
    }
    steps = (step_line(step, **odd.get(step, {})) for step in range(1, 100_001))
    write_log(tmp_path / "metrics.jsonl", steps, end='{"step":100001,"lo')
    losses = {
        step: step_line(step)["loss"] + 0.1 for step in range(5000, 100_001, 5000)
    }
    evaluations = (
        {"step": s, "loss": x, "perplexity": math.exp(x)} for s, x in losses.items()
    )
    write_log(tmp_path / "eval.jsonl", evaluations)
    (tmp_path / "status.json").write_text(json.dumps(status(64)))
    browser.report(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 1 << 20
    assert browser.text("header").endswith("running step 100,000 of 150,000")
    for figure in [
        "▼",
        "163,840 tokens/s",
        "41% of peak",
        "stage 1 90% busy",
        "5 h 33 min",
    ]:
        assert figure in browser.text("#glance")
    assert "1 step skipped" in browser.text("#notes") and "read" not in browser.text(
        "#notes"
    )
    assert browser.text(".busiest .name") == "1 cuda:1 model.layers.1"
    assert browser.hover(".track i") == "forward, micro-batch 0, chunk 0: 1 ms"
    assert "to 9.750)" in browser.hover(".plot", 0.5005)
    browser.photograph("100000-steps")


def test_a_run_that_diverges_on_one_stage_says_that_it_failed(tmp_path, train, browser):
    trainer = train(
        tmp_path, "optimizer.kind=sgd", "optimizer.lr=1e30", "pipeline.stages=1"
    )
    assert trainer.wait(60) == 1
    browser.report(tmp_path)
    assert browser.text(".state") == "failed"
    assert browser.texts("#notes b") == ["The run failed.", "10 steps skipped."]
    assert "not finite for 10 steps in a row" in browser.text("#notes .error")
    assert browser.texts("#glance h2") == ["Loss", "Throughput", "Load", "Trained for"]
    assert browser.texts("#charts figure:first-child .key") == ["training", "skipped"]
    browser.photograph("diverged")


def test_a_run_with_little_or_nothing_to_show_says_so(tmp_path, browser):
    write_log(tmp_path / "metrics.jsonl", [])
    browser.report(tmp_path)
    assert browser.text("#notes") == "No step has ended yet."

    write_log(
        tmp_path / "metrics.jsonl", [step_line(1, loss=None, step_seconds=0), "junk"]
    )
    (tmp_path / "status.json").write_text("{")
    browser.report(tmp_path)
    assert "Loss not finite" in browser.text("#glance")
    assert "read: 1. status.json could not be read" in browser.text("#notes")

    (tmp_path / "status.json").write_text(
        json.dumps(status(2, updated=time.time() - 7230))
    )
    browser.report(tmp_path)
    assert "reported nothing for 2 h 0 min" in browser.text("#notes")
    assert "Time left" not in browser.text("#glance")


def test_names_stay_text(tmp_path, browser):
    run, name = tmp_path / HOSTILE, f"</script></title>{HOSTILE}"
    run.mkdir()
    write_log(run / "metrics.jsonl", [step_line(1)])
    hostile = status(1, bottleneck=f"{name} `{name}`")
    hostile["stages"][0] |= {"device": name, "starts_at": name}
    (run / "status.json").write_text(json.dumps(hostile))
    browser.report(run)
    assert browser.text("h1") == HOSTILE and browser.texts("main code") == [name, name]
    assert browser.hover(".stage .name") == f"{name}, from {name}"
    assert len(browser.texts("img, script")) == 1
    browser.photograph("hostile")


def test_a_report_needs_a_run_and_overwrites_only_html(tmp_path):
    def refusal(*arguments):
        command = [TROUPE, "report", *arguments]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        assert ended.returncode == 2
        return ended.stderr

    assert "is not a run" in refusal(tmp_path)
    write_log(tmp_path / "metrics.jsonl", [])
    assert "is not an .html file" in refusal(
        tmp_path, "--to", tmp_path / "metrics.jsonl"
    )


def test_the_live_page_follows_a_run_through_a_kill_to_its_stop(
    tmp_path, train, browser
):
    def step():
        return int(browser.text(".steps b").replace(",", ""))

    job = ["train.steps=10000000", "checkpoint.every=20"]
    trainer = train(tmp_path, *job, "metrics.listen=127.0.0.1:0")
    address = address_of(trainer, "watch")
    browser.open(f"http://{address}/")
    browser.evaluate("window.isSamePage = true")
    until(lambda: step() > 20 and browser.text(".state") == "running")
    browser.hover(".plot")
    seen = step()
    until(lambda: step() > seen)
    assert browser.text(".tip") and browser.driver.get_log("browser") == []

    trainer.kill()
    until(lambda: browser.text(".state") == "gone")
    assert browser.driver.find_element("id", "gone").is_displayed()
    browser.photograph("killed")

    trainer = train(tmp_path, *job, f"metrics.listen={address}")
    until(lambda: browser.text(".state") == "running")
    assert not browser.driver.find_element("id", "gone").is_displayed()
    trainer.terminate()
    trainer.wait(60)
    until(lambda: browser.text(".state") == "stopped", 10)
    assert step() == len(log(tmp_path / "metrics.jsonl")) and browser.evaluate(
        "isSamePage"
    )
    browser.photograph("resumed")


def test_viewers_that_stall_hold_up_neither_training_nor_its_end(tmp_path, train):
    def steps():
        return len(log(tmp_path / "metrics.jsonl"))

    trainer = train(tmp_path, "train.steps=10000000", "metrics.listen=127.0.0.1:0")
    host, port = address_of(trainer, "watch").split(":")
    until(steps)
    # Half never finish asking and half never read, and they outnumber the places.
    request = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with contextlib.ExitStack() as stack:
        viewers = [socket.create_connection((host, port)) for _ in range(100)]
        for viewer, sent in zip(viewers, [request[:9], request] * 50, strict=True):
            stack.enter_context(viewer).sendall(sent)
        before = steps()
        until(lambda: steps() > before + 10)
        # The server has not yet given up on them.
        with pytest.raises(BlockingIOError):
            viewers[0].recv(1, socket.MSG_DONTWAIT)
        trainer.terminate()
        assert trainer.wait(60) == 128 + 15
