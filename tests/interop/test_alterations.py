"""Models with a fresh output layer or tied weights, from PyTorch's exporters to onnxruntime."""

import json
import os
import subprocess

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

JOB = """
model.path = "model.onnx"
data = { train = "rows.safetensors", eval = "rows.safetensors", shuffle = false }
loss.kind = "cross_entropy"
train = { steps = 3, batch_size = 8 }
pipeline = { devices = ["cpu"], stages = 2 }
optimizer.lr = 0.02
metrics.listen = "off"
"""


def export(folder, model, x, dynamo):
    rows = (
        {"dynamic_shapes": ({0: "rows"},)}
        if dynamo
        else {"dynamic_axes": {"x": [0], "y": [0]}}
    )
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(
        model.eval(), (x,), folder / "model.onnx", dynamo=dynamo, **names, **rows
    )


def train(folder, x, labels, *settings):
    """The trained model's file, once onnxruntime has given it the run's last loss."""
    save_file({"x": x, "labels": labels}, folder / "rows.safetensors")
    (folder / "job.toml").write_text(JOB)
    command = [
        os.environ["TROUPE_BINARY"],
        "train",
        folder / "job.toml",
        "--out",
        folder / "run",
    ]
    subprocess.run(command + [f"--set={setting}" for setting in settings], check=True)

    path = folder / "run/model.onnx"
    onnx.checker.check_model(path, full_check=True)
    scores = torch.tensor(
        onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0]
    )
    loss = nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten()).item()
    assert loss == pytest.approx(
        json.loads((folder / "run/eval.jsonl").read_text())["loss"], 1e-5
    )
    return onnx.load(path)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("head", ["rows", "tokens", "convolution"])
def test_a_fresh_output_layer_runs_in_onnxruntime(tmp_path, head, dynamo):
    dense = [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)]
    layers, shape, targets = {
        "rows": (dense, [8, 4], [8]),
        "tokens": (dense, [8, 5, 4], [8, 5]),
        "convolution": (
            [nn.Conv2d(2, 4, 2, 2), nn.Tanh(), nn.Conv2d(4, 3, 1), nn.Flatten()],
            [8, 2, 2, 2],
            [8],
        ),
    }[head]
    x = torch.randn(shape)
    export(tmp_path, nn.Sequential(*layers), x, dynamo)
    trained = train(tmp_path, x, torch.randint(7, targets), "model.classes=7")
    assert trained.graph.output[0].type.tensor_type.shape.dim[-1].dim_value == 7


def test_muon_on_a_head_that_is_tied_again_follows_pytorch(tmp_path):
    torch.manual_seed(0)
    table, hidden, head = (
        nn.Embedding(11, 6),
        nn.Linear(6, 6),
        nn.Linear(6, 11, bias=False),
    )
    head.weight = table.weight
    model = nn.Sequential(table, hidden, nn.Tanh(), head)
    x, labels = torch.randint(11, [2, 8, 5])
    export(tmp_path, model, x, dynamo=False)
    train(tmp_path, x, labels, "optimizer.kind=muon", "loss.label_smoothing=0.1")

    optimizers = [
        torch.optim.Muon([hidden.weight], lr=0.02),
        torch.optim.AdamW([table.weight, hidden.bias], lr=0.02, weight_decay=0.1),
    ]
    for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines():
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x).mT, labels, label_smoothing=0.1)
        assert json.loads(line)["loss"] == pytest.approx(loss.item(), 1e-3)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
