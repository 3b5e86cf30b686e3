"""Runs the `troupe` binary as a user would. Build it first, or name it in $TROUPE."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TROUPE = os.environ.get("TROUPE", ROOT / "target/debug/troupe")


def until(find, seconds=60):
    """The first true value of `find()`."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def log(path):
    """Its whole lines."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.fixture
def train(tmp_path_factory):
    """Starts the digits job in a run folder, and kills whatever is left at the end."""
    started = []

    def start(run, *settings, options=()):
        defaults = [
            "train.batch_size=16",
            "pipeline.devices=['cpu']",
            "metrics.listen=off",
        ]
        command = [TROUPE, "train", ROOT / "stages/digits.toml", "--out", run, *options]
        for setting in [*defaults, *settings]:
            command += ["--set", setting]
        # A pipe that nobody reads would fill, and stall a long run.
        said = tmp_path_factory.mktemp("said") / "stderr"
        with said.open("w") as stderr:
            started.append(subprocess.Popen(command, stderr=stderr))
        started[-1].said = said.read_text
        return started[-1]

    yield start
    for trainer in started:
        trainer.kill()
        trainer.wait()


def finish(trainer):
    """What a trainer said, once it has ended well."""
    assert trainer.wait(120) == 0, trainer.said()
    return trainer.said()


def address_of(trainer, served):
    """Where it says to `watch` it, or to find its `metrics`."""
    line = re.compile(rf"^{served} at http://(.*)/", re.MULTILINE)
    return until(lambda: line.search(trainer.said()))[1]
