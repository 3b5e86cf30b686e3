"""Races troupe against PyTorch on architectures of many kinds, and prints a table, worst first.

    python wide.py TROUPE                  # every workload that is sized for this machine
    python wide.py TROUPE swin_tiny unet

It exits 1 if a workload does not train, or its losses differ from PyTorch's.
"""

import argparse
import subprocess
import sys

import torch

from versus import agrees, fastest, race
from workloads import ON_CPU, ON_GPU, WORKLOADS


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--stages", default="1" if on_gpu else "1,2")
    parser.add_argument("--modes", default="graphs" if on_gpu else "eager,compile")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    rows, failed = [], []
    for name in args.workloads or (ON_GPU if on_gpu else ON_CPU):
        try:
            ours, peers = race(args.troupe, name, args.stages, args.modes, args.set)
        except subprocess.CalledProcessError as error:
            failed.append(f"{name}: {error}")
            continue
        if not all(agrees(run, peers[0]) for run in ours):
            failed.append(f"{name}: the losses or gradients differ from PyTorch's")
            continue
        seconds, peer = fastest(ours)["step_seconds"], fastest(peers)
        cells = f"{name} | {seconds} s | {peer['step_seconds']} s | {peer['mode']}"
        rows.append((peer["step_seconds"] / seconds, cells))

    print("| workload | troupe's step | PyTorch's step | its mode | speed-up |")
    print("| --- | --- | --- | --- | --- |")
    for ratio, cells in sorted(rows):
        print(f"| {cells} | {ratio:.2f} |")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
