"""Times troupe beside PyTorch on the same weights and rows, and prints the ratio.

    python versus.py TROUPE gpt2 --stages 1,2,4 --modes compile,graphs

Each side counts at its fastest setting. A run whose losses differ from PyTorch's does not count.
With `--modes ""` troupe runs alone.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WARM_UP_STEPS = 3
FIRST_LOSS_RTOL = 5e-3
GRAD_NORM_RTOL = 0.1
# The third loss is judged against how far two updates moved PyTorch's.
PROGRESS_RTOL = 0.2

Figures = dict[str, Any]


def exported(workload: str) -> Path:
    """The workload's job file, written on first use."""
    folder = Path(tempfile.gettempdir()) / "troupe-bench" / workload
    if not (folder / "job.toml").exists():
        subprocess.run(
            [sys.executable, HERE / "export.py", workload, folder], check=True
        )
    return folder / "job.toml"


def time_troupe(troupe: str, job: Path, settings: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        overrides = [word for setting in settings for word in ("--set", setting)]
        start = time.perf_counter()
        subprocess.run(
            [troupe, "train", str(job), "--out", str(run), *overrides], check=True
        )
        wall = time.perf_counter() - start
        steps = [
            json.loads(line)
            for line in (run / "metrics.jsonl").read_text().splitlines()
        ]
    seconds = [step["step_seconds"] for step in steps]
    return {
        "troupe": " ".join(settings),
        "step_seconds": round(statistics.median(seconds[WARM_UP_STEPS:]), 4),
        "outside_steps_seconds": round(wall - sum(seconds), 1),
        "first_loss": steps[0]["loss"],
        "third_loss": steps[2]["loss"],
        "first_grad_norm": steps[0]["grad_norm"],
    }


def time_peer(workload: str, mode: str) -> Figures:
    command = [sys.executable, str(HERE / "peer.py"), workload, "--modes", mode]
    output = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return dict(json.loads(output.splitlines()[-1]))


def agrees(ours: Figures, peer: Figures) -> bool:
    slack = FIRST_LOSS_RTOL * peer["first_loss"]
    progress = abs(peer["third_loss"] - peer["first_loss"])
    allowed = {
        "first_loss": slack,
        "third_loss": slack + PROGRESS_RTOL * progress,
        "first_grad_norm": GRAD_NORM_RTOL * peer["first_grad_norm"],
    }
    return all(abs(ours[key] - peer[key]) <= limit for key, limit in allowed.items())


def shown(figures: Figures) -> Figures:
    print(json.dumps(figures), flush=True)
    return figures


def race(
    troupe: str, workload: str, stages: str, modes: str, settings: list[str]
) -> tuple[list[Figures], list[Figures]]:
    """troupe's figures for each number of stages, and PyTorch's for each mode."""
    job = exported(workload)
    ours = [
        shown(time_troupe(troupe, job, [f"pipeline.stages={count}", *settings]))
        for count in stages.split(",")
    ]
    return ours, [shown(time_peer(workload, mode)) for mode in modes.split(",") if mode]


def fastest(runs: list[Figures]) -> Figures:
    return min(runs, key=lambda run: run["step_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("workload")
    parser.add_argument("--stages", default="1,2")
    parser.add_argument(
        "--modes", default="eager,compile", help="of eager, compile, graphs"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--at-least", type=float, default=0.0, help="exit 1 below this ratio"
    )
    args = parser.parse_args()

    ours, peers = race(args.troupe, args.workload, args.stages, args.modes, args.set)
    if not peers:
        return
    if not all(agrees(run, peers[0]) for run in ours):
        sys.exit(f"{args.workload}: the losses or gradients differ from PyTorch's")
    ratio = fastest(peers)["step_seconds"] / fastest(ours)["step_seconds"]
    print(f"{args.workload}: {ratio:.2f} times PyTorch's best speed")
    sys.exit(0 if ratio >= args.at_least else 1)


if __name__ == "__main__":
    main()
