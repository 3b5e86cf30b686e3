"""Prints the planner's predictions for large models, as a table. It trains nothing.

python predict.py TROUPE scaling   # on many GPUs
python predict.py TROUPE published # beside torchtitan's measurements, at its layouts
python predict.py TROUPE fits      # on small GPUs, by each method of fine-tuning
"""

import argparse
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from chats import ARCHITECTURES, SIZES

JOB = """\
model = { path = ".", init = "random" }
data = { train = "tokens.bin", token_type = "u32" }
train.steps = 1
optimizer.lr = 1e-4
"""
METHODS = {
    "QLoRA": ["lora.rank=16", "model.quantize=nf4"],
    "LoRA": ["lora.rank=16"],
    "in full, with compact state": ["optimizer.state=8bit", "optimizer.master=bf16"],
    "in full": [],
}
SCALES = {
    "llama_8b": [8, 32, 128, 512],
    "llama_70b": [8, 16, 64, 256, 512],
    "llama_405b": [1024],
}
HOST = "pipeline.host_memory_limit=2TiB"
# Runs in torchtitan's benchmarks of December 2024 and June 2025, compiled and without async tensor
# parallelism: the model, the card, the precision, tensor ranks, sharded replicas, the rows of each, the
# activation checkpointing, and the tokens a second for each GPU.
TORCHTITAN = [
    ("llama_8b", "H100-96GB", "bf16", 1, 8, 2, "selective", 6667),
    ("llama_8b", "H100-96GB", "bf16", 1, 128, 2, "selective", 6514),
    ("llama_8b", "H100-96GB", "bf16", 8, 8, 12, "selective", 4378),
    ("llama_70b", "H100-96GB", "bf16", 8, 32, 16, "full", 597),
    ("llama_8b", "H200", "fp8", 1, 32, 2, "selective", 10938),
    ("llama_8b", "H200", "fp8", 1, 64, 2, "selective", 10753),
]


def plan(
    troupe: str,
    model: str,
    devices: str,
    batch: tuple[int, int],
    settings: list[str],
    **changes: int,
) -> dict[str, Any] | None:
    """The plan for a batch of (rows, tokens in each), if the job fits."""
    rows, length = batch
    settings = [f"train.batch_size={rows}", f"data.sequence_length={length}", *settings]
    sizes = dict(zip(SIZES, ARCHITECTURES[model], strict=True)) | changes
    config = {"model_type": "llama", "max_position_embeddings": length, **sizes}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokens.bin").write_bytes(bytes([1, 0, 0, 0]) * 2 * length)
        (folder / "job.toml").write_text(JOB)
        command = [troupe, "plan", "job.toml", "--json", f"--devices={devices}"]
        command += [f"--set={setting}" for setting in settings]
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=False
        )
    if "may use" in done.stderr:
        return None
    if done.returncode:
        raise SystemExit(done.stderr)
    return dict(json.loads(done.stdout))


def scaling(troupe: str) -> Iterator[list[str]]:
    rows, length = 1024, 4096
    for model, counts in SCALES.items():
        for gpus in counts:
            start = time.perf_counter()
            found = plan(troupe, model, f"{gpus}xH100", (rows, length), [HOST])
            if not found:
                yield [model, str(gpus), "does not fit"]
                continue
            stages, seconds = found["stages"], found["step_seconds"]
            star = "*" if found["shard"] == "weights" else ""
            yield [
                model,
                str(gpus),
                f"{len(stages)} × {found['tensor']} × {found['replicas']}{star}",  # noqa: RUF001
                str(sum(len(stage["recomputed"]) for stage in stages)),
                f"{seconds:.1f} s",
                f"{rows * length / seconds / gpus:,.0f}",
                f"{found['idle_share']:.0%}",
                f"{max(stage['memory_bytes'] for stage in stages) / 2**30:.0f} GiB",
                f"{time.perf_counter() - start:.0f} s",
            ]


def selective_share(model: str, length: int) -> float:
    """What torchtitan's selective checkpointing recomputes, as a share of the FLOPs of troupe's.

    It repeats every second product of a block: the keys', attention's output's and the MLP's second.
    troupe repeats all but the MLP's last.
    """
    _, hidden, inner, _, heads, key_heads, _ = ARCHITECTURES[model]
    keys = hidden * key_heads / heads
    causal_attention = length
    everything = 2 * (hidden + keys + inner) + causal_attention
    return (keys + hidden + inner) / everything


def step_seconds(
    troupe: str, model: str, devices: str, batch: tuple[int, int], settings: list[str]
) -> Callable[..., float]:
    """The step's time by its `recompute` and any changes to the model, or NaN if it does not fit."""

    def seconds(recompute: str, **changes: int) -> float:
        own = [*settings, f"pipeline.recompute={recompute}"]
        found = plan(troupe, model, devices, batch, own, **changes)
        return float(found["step_seconds"]) if found else math.nan

    return seconds


def published(troupe: str) -> Iterator[list[str]]:
    length, few = 8192, 4
    for model, card, precision, tensor, replicas, rows, saving, measured in TORCHTITAN:
        gpus = tensor * replicas
        layout = {"stages": 1, "tensor": tensor, "replicas": replicas}
        settings = [f"pipeline.{key}={value}" for key, value in layout.items()]
        settings += ["pipeline.shard=weights", "pipeline.offload=never"]
        settings += [f"train.micro_batch_size={rows}", f"train.precision={precision}"]
        batch = (rows * replicas, length)
        step = step_seconds(troupe, model, f"{gpus}x{card}", batch, settings)
        seconds = step("always")
        if saving == "selective":
            # troupe has no such setting. Only a model of few blocks fits with none recomputed.
            short = [step(x, num_hidden_layers=few) for x in ("always", "never")]
            blocks = ARCHITECTURES[model][SIZES.index("num_hidden_layers")]
            recomputing = (short[0] - short[1]) * blocks / few
            seconds -= (1 - selective_share(model, length)) * recomputing
        rate = rows * length / tensor / seconds
        cells = [f"{rate:,.0f}", f"{rate / measured - 1:+.0%}"]
        yield [
            f"{model}, {precision}",
            f"{gpus} {card}",
            f"{tensor} × {replicas}",  # noqa: RUF001
            f"{measured:,}",
            *(["does not fit", ""] if math.isnan(rate) else cells),
        ]


def fits(troupe: str) -> Iterator[list[str]]:
    """For each size of GPU, the host's memory and the tokens a second."""
    rows, length = 16, 2048
    jobs = [("llama_8b", method) for method in METHODS] + [("llama_70b", "QLoRA")]
    for model, method in jobs:
        cells = [f"{model}, {method}"]
        for devices in ("1x8GiB", "1x24GiB", "2x24GiB", "1x80GiB"):
            found = plan(troupe, model, devices, (rows, length), METHODS[method])
            cells.append(
                f"{found['host_memory_bytes'] / 2**30:.0f} GiB, "
                f"{rows * length / found['step_seconds']:,.0f}"
                if found
                else "does not fit"
            )
        yield cells


def main() -> None:
    tables = {"scaling": scaling, "published": published, "fits": fits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=Path)
    parser.add_argument("table", choices=tables)
    args = parser.parse_args()
    for cells in tables[args.table](str(args.troupe.absolute())):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
