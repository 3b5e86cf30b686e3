"""A real Prometheus scrapes real runs, and answers every query of the dashboard and the alerts."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request

import pytest
from conftest import ROOT, address_of, log, until

DASHBOARDS = ROOT / "dashboards"
ENDLESS = ["train.steps=10000000", "metrics.listen=127.0.0.1:0"]
# The environment's proxy could not reach this machine's loopback.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(address, path):
    with LOOPBACK.open(f"http://{address}{path}", timeout=30) as response:
        return response.read().decode()


def promtool(*arguments, stdin=None):
    ended = subprocess.run(
        ["promtool", *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


class Prometheus:
    def __init__(self, address):
        self.address = address

    def ask(self, path, **parameters):
        answer = get(
            self.address, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        )
        return json.loads(answer)["data"]

    def values(self, query):
        return [
            float(sample["value"][1])
            for sample in self.ask("query", query=query)["result"]
        ]


@pytest.fixture
def prometheus(tmp_path):
    """Starts one with the project's own configuration, but for its targets and its pace."""
    started = []

    def start(targets):
        config = (DASHBOARDS / "prometheus.yml").read_text()
        config = config.replace('["127.0.0.1:9464"]', json.dumps(targets))
        (tmp_path / "prometheus.yml").write_text(
            re.sub(r"interval: \w+", "interval: 1s", config)
        )
        (tmp_path / "alerts.yml").symlink_to(DASHBOARDS / "alerts.yml")
        said = tmp_path / "prometheus.log"
        command = [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
        ]
        with said.open("w") as stderr:
            command.append("--web.listen-address=127.0.0.1:0")
            started.append(subprocess.Popen(command, cwd=tmp_path, stderr=stderr))
        until(lambda: "ready to receive web requests" in said.read_text())
        return Prometheus(
            until(lambda: re.search(r"address=(127\S+:[1-9]\d*)", said.read_text()))[1]
        )

    yield start
    for server in started:
        server.kill()
        server.wait()


def dashboard_queries():
    dashboard = json.loads((DASHBOARDS / "grafana/troupe.json").read_text())
    queries = [
        x["expr"] for panel in dashboard["panels"] for x in panel.get("targets", [])
    ]
    return [
        x.replace("$run", "digits|gpt2").replace("$__rate_interval", "1m")
        for x in queries
    ]


def test_every_query_of_the_dashboard_and_the_alerts_finds_data(
    tmp_path, train, prometheus
):
    # A classifier has an accuracy, and a language model has tokens and a perplexity.
    gpt2 = ROOT / "tests/zoo/gpt2"
    language = [f"data.{key}={gpt2}/train.safetensors" for key in ["train", "eval"]]
    language += [f"model.path={gpt2}/model.onnx", "loss.kind=causal_lm"]
    often = [*ENDLESS, "train.eval_every=5", "checkpoint.every=1s"]
    trainers = [
        train(tmp_path / "digits", *often),
        train(tmp_path / "gpt2", *often, *language),
    ]
    server = prometheus([address_of(trainer, "metrics") for trainer in trainers])
    until(lambda: len(server.values("increase(troupe_checkpoint_step[1m]) > 5")) == 2)
    until(lambda: len(server.values("troupe_eval_loss > 0")) == 2)

    queries = dashboard_queries()
    assert len(queries) > 25
    for query in queries:
        values = server.values(query)
        # A CPU has no known peak.
        is_known = not query.startswith("troupe_utilisation_ratio")
        assert values and any(map(math.isfinite, values)) == is_known, query
    assert server.ask("label/run/values", **{"match[]": "troupe_run_info"}) == [
        "digits",
        "gpt2",
    ]

    # The alerts' own tests make their series up, so they would miss one that was renamed.
    for name in set(
        re.findall(r"troupe[_:][\w:]+", (DASHBOARDS / "alerts.yml").read_text())
    ):
        until(lambda name=name: server.values(name), 10)
    [group] = server.ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_the_series_are_clean_and_count_what_the_logs_hold(tmp_path, train):
    run = tmp_path / 'a "run"\\\nof {mine}'
    address = address_of(
        train(run, *ENDLESS, "train.eval_every=5", "checkpoint.every=5"), "metrics"
    )
    until(lambda: len(log(run / "metrics.jsonl")) > 12)
    page = get(address, "/metrics")
    assert promtool("check", "metrics", stdin=page) == ""

    def value(name):
        return float(re.search(rf"^troupe_{name}{{.*}} (\S+)$", page, re.MULTILINE)[1])

    assert value("eval_loss") in [line["loss"] for line in log(run / "eval.jsonl")]
    assert value("loss") in [line["loss"] for line in log(run / "metrics.jsonl")]
    assert 12 <= value("samples_total") / 16 <= len(log(run / "metrics.jsonl"))
    assert value("checkpoint_timestamp_seconds") > value("start_timestamp_seconds") > 0

    documented = set(
        re.findall(r"`(troupe_\w+)`", (ROOT / "docs/reference/metrics.md").read_text())
    )
    assert documented == set(re.findall(r"# HELP (\w+)", page))


def test_each_alert_fires_and_stays_quiet():
    promtool("check", "config", DASHBOARDS / "prometheus.yml")
    promtool("test", "rules", DASHBOARDS / "alerts.test.yml")
    alerts = set(re.findall(r"alert: (\w+)", (DASHBOARDS / "alerts.yml").read_text()))
    tests = (DASHBOARDS / "alerts.test.yml").read_text()
    quiet = set(re.findall(r"alertname: (\w+),.*exp_alerts: \[\]", tests))
    assert alerts == quiet == set(re.findall(r"alertname: (\w+)\n", tests))
