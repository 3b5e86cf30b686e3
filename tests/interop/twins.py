"""Trains one model twice, with troupe and with PyTorch, and compares the two."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

STEPS = 3
LOSSES = {
    "cross_entropy": lambda y, labels: functional.cross_entropy(
        y.flatten(0, -2), labels.flatten()
    ),
    "mse": functional.mse_loss,
    "output": lambda loss, _: loss,
}


@dataclass
class Twins:
    """Every step is on all the rows, so a wrong update shows in the next loss."""

    folder: Path
    module: torch.nn.Module
    inputs: dict
    labels: torch.Tensor
    lr: float
    loss: str = "cross_entropy"
    micro_batch_size: int = 1
    pytorch_dtype: torch.dtype = torch.float32
    settings: str = ""

    def export(self, axes=("batch",), **options):
        """As docs/reference/exporting.md advises, with these leading axes left open."""
        state = {name: x.clone() for name, x in self.module.state_dict().items()}
        axes = dict(enumerate(axes))
        shapes = dict.fromkeys(self.inputs, axes)
        if options.setdefault("dynamo", True):
            options = {"optimize": False, "dynamic_shapes": shapes} | options
        else:
            options |= {
                "training": torch.onnx.TrainingMode.TRAINING,
                "do_constant_folding": False,
                "dynamic_axes": shapes,
            }
        torch.onnx.export(
            self.module.train(),
            (),
            self.folder / "model.onnx",
            kwargs=self.inputs,
            input_names=list(self.inputs),
            output_names=["logits"],
            verbose=False,
            **options,
        )
        self.module.load_state_dict(state)
        return self

    def troupe_losses(self, data=None, output_dtype="auto"):
        """`data` is the job's table of that name; by default, the tensors in a file."""
        if data is None:
            columns = self.inputs | {"labels": self.labels}
            columns = {name: x.contiguous() for name, x in columns.items()}
            save_file(columns, self.folder / "train.safetensors")
            data = 'train = "train.safetensors"'
        (self.folder / "job.toml").write_text(f"""
            model.path = "model.onnx"
            {self.settings}
            loss.kind = "{self.loss}"
            optimizer = {{ kind = "sgd", lr = {self.lr} }}
            pipeline = {{ stages = 2, devices = ["cpu"] }}
            metrics.listen = "off"
            [train]
            steps = {STEPS}
            batch_size = {len(self.labels)}
            micro_batch_size = {self.micro_batch_size}
            [output]
            dtype = "{output_dtype}"
            [data]
            shuffle = false
            {data}
        """)
        binary = Path(os.environ["TROUPE_BINARY"]).absolute()
        command = [binary, "train", "job.toml", "--out", "run"]
        done = subprocess.run(
            command, check=False, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        lines = (self.folder / "run/metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def pytorch_output(self):
        inputs = {
            name: x.to(self.pytorch_dtype) if x.is_floating_point() else x
            for name, x in self.inputs.items()
        }
        outputs = self.module(**inputs)
        return outputs if isinstance(outputs, torch.Tensor) else outputs[0]

    def pytorch_losses(self):
        self.module.to(self.pytorch_dtype)
        optimizer = torch.optim.SGD(self.module.parameters(), self.lr)
        losses = []
        for _ in range(STEPS):
            loss = LOSSES[self.loss](self.pytorch_output(), self.labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def onnxruntime_output(self, path):
        session = onnxruntime.InferenceSession(self.folder / path)
        feed = {name: x.numpy() for name, x in self.inputs.items()}
        return torch.from_numpy(session.run(None, feed)[0])

    def assert_agree(self, data=None, tolerance=1e-3):
        """The losses agree, and onnxruntime's trained model is PyTorch's."""
        ours, theirs = self.troupe_losses(data), self.pytorch_losses()
        print(f"troupe {ours}\nPyTorch {theirs}")
        # Otherwise a run that trained nothing would pass too.
        assert abs(theirs[-1] - theirs[0]) > 20 * tolerance
        assert ours == pytest.approx(theirs, abs=tolerance)
        self.module.eval()
        with torch.no_grad():
            expected = self.pytorch_output()
        got = self.onnxruntime_output("run/model.onnx")
        assert (got - expected).norm() < tolerance * expected.norm()
