"""Runs every GPU test, and then troupe's side of the races. Use it after any change to GPU code.

    python benches/race/gpu.py                  # builds, and runs
    python benches/race/gpu.py --pack FOLDER    # only builds, for a GPU machine with no Rust
    python benches/race/gpu.py --from FOLDER    # runs what was packed

Tests of many cases in many splits run only enough pairs to use each; `--thorough` runs all pairs.
It exits 1 if a test fails or a race does not train. The step times are for comparing with
docs/performance.md. Exporting the races' models needs PyTorch and transformers.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from chats import train, write_jobs
from versus import HERE, exported, shown

ROOT = HERE.parent.parent
SUITES = ["graph", "hub", "pipeline", "stress"]
WORKLOADS = ["gpt2", "bert", "resnet50", "llama_1b"]
# These measure time or free memory, so they need the GPU to themselves.
ALONE = ("wall_time", "out_of_memory")
# These take longest, so they start first.
LONGEST = ("operators", "bad_numbers", "memory::", "random_programs")
TESTS_AT_ONCE = 6
# Each of these tests starts up to eight processes, and a GPU refuses a few dozen.
MANY_PROCESSES = ("zoo::", "nccl::")
ZOO_TESTS_AT_ONCE = 2
TIMED_STEPS = 8


@dataclass(frozen=True)
class Test:
    suite: Path
    name: str

    def passes(self) -> bool:
        began = time.perf_counter()
        result = subprocess.run(
            [self.suite, "--ignored", "--exact", self.name],
            cwd=ROOT,
            env=os.environ | {"TROUPE_BINARY": str(self.suite.with_name("troupe"))},
            capture_output=True,
            text=True,
            check=False,
        )
        passed = result.returncode == 0
        details = "" if passed else f"\n{result.stdout}{result.stderr}"
        seconds = time.perf_counter() - began
        outcome = "ok" if passed else "FAILED"
        print(f"{outcome} {seconds:.0f} s {self.name}{details}", flush=True)
        return passed


def pack(folder: Path) -> None:
    """Builds the release binary and the test suites, and copies them into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    tests = ["test", "--no-run", *(f"--test={suite}" for suite in SUITES)]
    for command, wanted in [(tests, SUITES), (["build", "--release"], ["troupe"])]:
        cargo = ["cargo", *command, "--locked", "--message-format=json"]
        for line in subprocess.check_output(cargo, cwd=ROOT, text=True).splitlines():
            message = json.loads(line)
            if message.get("executable") and message["target"]["name"] in wanted:
                shutil.copy(message["executable"], folder / message["target"]["name"])


def gpu_tests(folder: Path) -> list[Test]:
    tests = []
    for suite in (folder / name for name in SUITES):
        command = [str(suite), "--ignored", "--list", "--format=terse", "gpu"]
        command += ["--skip", "nvrtc"]  # It needs no GPU, so CI runs it.
        lines = subprocess.check_output(command, text=True).splitlines()
        tests += [Test(suite, line.removesuffix(": test")) for line in lines]
    return tests


def race(troupe: Path, jobs: dict[str, Path]) -> None:
    for name, job in jobs.items():
        # No checkpoint is written, but a run asks for the disk space of all that it would keep.
        settings = [f"train.steps={10 * TIMED_STEPS}", "checkpoint.keep=1"]
        settings += ["model.init=random"] if name.startswith("chats") else []
        shown(train(str(troupe), job, settings, TIMED_STEPS) | {"troupe": name})


def check(folder: Path, workloads: list[str]) -> bool:
    began = time.perf_counter()
    tests = gpu_tests(folder)
    alone = [test for test in tests if any(word in test.name for word in ALONE)]
    zoo = [test for test in tests if test.name.startswith(MANY_PROCESSES)]
    together = [test for test in tests if test not in alone + zoo]
    together.sort(key=lambda test: not any(word in test.name for word in LONGEST))
    # Exporting takes one core for each model, and hides behind the tests.
    with (
        ThreadPoolExecutor() as exporters,
        ThreadPoolExecutor(TESTS_AT_ONCE) as pool,
        ThreadPoolExecutor(ZOO_TESTS_AT_ONCE) as zoo_pool,
    ):
        exports = exporters.map(exported, workloads)
        of_zoo = zoo_pool.map(Test.passes, zoo)
        results = [*pool.map(Test.passes, together), *of_zoo]
        jobs = dict(zip(workloads, exports, strict=True))
    results += [test.passes() for test in alone]

    chats = Path(tempfile.gettempdir(), "troupe-bench", "chats_llama_1b")
    write_jobs(chats, "llama_1b")
    jobs |= {f"chats_{kind}": chats / f"{kind}.toml" for kind in ("full", "lora")}
    race(folder / "troupe", jobs)
    print(f"{time.perf_counter() - began:.0f} s in all")
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    binaries = parser.add_mutually_exclusive_group()
    binaries.add_argument("--pack", type=Path, metavar="FOLDER")
    binaries.add_argument("--from", type=Path, metavar="FOLDER", dest="packed")
    parser.add_argument("--workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--thorough", action="store_true")
    args = parser.parse_args()
    if not args.thorough:
        os.environ["TROUPE_QUICK"] = "1"
    folder = (args.pack or args.packed or ROOT / "target/gpu").absolute()
    if not args.packed:
        pack(folder)
    if not args.pack and not check(folder, args.workloads):
        sys.exit(1)


if __name__ == "__main__":
    main()
