"""Runs the `troupe` binary under real launchers. Build it first, or name a debug build in $TROUPE.

torchrun must be on PATH. Slurm and network namespaces need root, and NCCL one GPU.
TROUPE_STRESS=long runs every case where the default runs a share.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TROUPE = Path(os.environ.get("TROUPE", ROOT / "target/debug/troupe")).absolute()
IS_LONG = os.environ.get("TROUPE_STRESS") == "long"
# NCCL lets processes share a GPU only if it takes them for different machines.
SHARING_A_GPU = ["sh", "-c", 'NCCL_HOSTID=$RANK NCCL_SOCKET_IFNAME=lo exec "$0" "$@"']

sys.path.insert(0, str(ROOT / "tests/zoo"))
import check

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)]
)


def until(find, seconds=120):
    """The first true value of `find()`."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Job:
    """A zoo case in a folder of its own."""

    def __init__(self, folder, case, device="cpu"):
        self.case, self.folder, self.run = (
            ROOT / "tests/zoo" / case,
            folder,
            folder / "run",
        )
        self.device, self.started = device, []
        for name in ("job.toml", "model.onnx", "train.safetensors"):
            shutil.copyfile(self.case / name, folder / name)

    def arguments(self, *settings):
        """Those of `troupe train`."""
        settings = (f"pipeline.devices=['{self.device}']", *settings)
        return ["job.toml", "--out", "run", *(f"--set={x}" for x in settings)]

    def start(self, launcher, *settings, fault=None):
        """`fault` is as src/runtime/stage/faults.rs describes it."""
        log = self.folder / f"log-{len(self.started)}"
        wrapper = [] if self.device == "cpu" else SHARING_A_GPU
        with log.open("w") as said:
            process = subprocess.Popen(
                [*launcher, *wrapper, TROUPE, "train", *self.arguments(*settings)],
                cwd=self.folder,
                env=os.environ | ({"TROUPE_FAULT": fault} if fault else {}),
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
            )
        process.said = log.read_text
        self.started.append(process)
        return process

    def steps(self):
        log = self.run / "metrics.jsonl"
        return log.read_text().count("\n") if log.exists() else 0

    def workers(self):
        """The id of each process that trains it, by rank."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "exe").samefile(TROUPE) and (process / "cwd").samefile(
                    self.folder
                ):
                    rank = re.search(
                        rb"\0(?:RANK|SLURM_PROCID)=(\d+)",
                        b"\0" + (process / "environ").read_bytes(),
                    )
                    found[int(rank[1])] = int(process.name)
        return found

    def pages(self):
        """Each process's metrics, by rank."""
        groups = json.loads((self.run / "targets.json").read_text())
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        urls = (f"http://{group['targets'][0]}/metrics" for group in groups)
        return [direct.open(url, timeout=10).read().decode() for url in urls]

    def assert_follows_pytorch(self):
        for process in self.started:
            assert process.wait(300) == 0, process.said()
        assert check.compare(self.case, self.run) == []


@pytest.fixture
def job(tmp_path):
    """Makes a job, and kills whatever is left of it at the end."""
    jobs = []
    yield lambda *which: jobs.append(Job(tmp_path, *which)) or jobs[-1]
    for made in jobs:
        for process in made.started:
            process.kill()
            process.wait()
        for worker in made.workers().values():
            os.kill(worker, signal.SIGKILL)
