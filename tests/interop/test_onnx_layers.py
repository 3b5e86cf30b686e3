"""PyTorch's rarer layers as its exporters write them, and ONNX's rarer settings."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from twins import Twins

EXPORTERS = {
    "dynamo": {},
    "legacy": {"dynamo": False},
    "opset 11": {"dynamo": False, "opset_version": 11},
    "opset 12": {"dynamo": False, "opset_version": 12},
}


class Sandwich(nn.Module):
    """A layer between two linear ones, so that gradients must pass through it."""

    def __init__(self, layer):
        super().__init__()
        self.before, self.layer, self.after = nn.Linear(6, 6), layer, nn.LazyLinear(3)

    def forward(self, x):
        y = self.layer(self.before(x))
        return self.after((y[0] if isinstance(y, tuple) else y).flatten(1))


def sandwich(folder, make, shape):
    torch.manual_seed(0)
    module, x = Sandwich(make()), torch.randn(4, *shape, 6)
    module(x)
    return Twins(
        folder, module, {"x": x}, torch.tensor([0, 1, 2, 1]), 0.05, micro_batch_size=2
    )


def resizing(**settings):
    return lambda: lambda x: functional.interpolate(x, **settings)


def warping(**settings):
    def warp(x):
        matrices = x[:, 0, :2, :3]
        grid = functional.affine_grid(
            matrices, [x.shape[0], 2, 4, 3], align_corners=False
        )
        return functional.grid_sample(x, grid, align_corners=False, **settings)

    return lambda: warp


def spectrum(x):
    frames = torch.stft(
        x.flatten(1), 8, 3, window=torch.hann_window(8), return_complex=True
    )
    return torch.view_as_real(frames)


SEQUENCE, IMAGE = (5,), (2, 5)
OLD, NEW = ["dynamo", "opset 11"], ["dynamo", "legacy"]
LAYERS = {
    "rnn": (
        lambda: nn.RNN(6, 4, nonlinearity="relu", batch_first=True),
        SEQUENCE,
        ["legacy"],
    ),
    "gru": (
        lambda: nn.GRU(6, 4, 2, batch_first=True, bidirectional=True),
        SEQUENCE,
        OLD,
    ),
    "long lstm": (lambda: nn.LSTM(6, 16, batch_first=True), (300,), ["opset 12"]),
    "nearest": (resizing(size=(7, 4)), IMAGE, OLD),
    "bilinear": (resizing(scale_factor=1.5, mode="bilinear"), IMAGE, OLD),
    "bicubic": (resizing(size=(8, 4), mode="bicubic", align_corners=True), IMAGE, OLD),
    "top": (lambda: lambda x: x.topk(2).values, SEQUENCE, OLD),
    "sort": (lambda: lambda x: x.sort(1).values, SEQUENCE, OLD),
    "reflect": (lambda: nn.ReflectionPad2d(2), IMAGE, ["opset 11"]),
    "shuffle": (lambda: nn.PixelShuffle(2), (4, 2), OLD),
    "group norm": (lambda: nn.GroupNorm(2, 4), (4, 2), OLD),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", batch_first=True),
        SEQUENCE,
        NEW,
    ),
    "warp": (warping(), IMAGE, NEW),
    "cubic warp": (
        warping(mode="bicubic", padding_mode="reflection"),
        IMAGE,
        ["dynamo"],
    ),
    "fold": (lambda: nn.Fold((3, 4), 2), (8,), NEW),
    "unfold": (lambda: nn.Unfold(2, stride=2), IMAGE, OLD),
    "stft": (lambda: spectrum, SEQUENCE, ["dynamo"]),
    "fft": (
        lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5),
        SEQUENCE,
        ["dynamo"],
    ),
}


@pytest.mark.parametrize(
    ("layer", "exporter"), [(name, x) for name in LAYERS for x in LAYERS[name][2]]
)
def test_a_layer_trains_as_in_pytorch(tmp_path, layer, exporter):
    twins = sandwich(tmp_path, *LAYERS[layer][:2])
    twins.export(**EXPORTERS[exporter]).assert_agree(tolerance=1e-4)


@pytest.mark.parametrize(
    ("dtype", "output", "saved"),
    [
        (torch.float16, "f16", torch.float16),
        (torch.bfloat16, "bf16", torch.bfloat16),
        (torch.float16, "auto", torch.float32),
        (torch.bfloat16, "auto", torch.float32),
    ],
)
def test_narrow_weights_train_in_f32_and_are_saved_as_the_job_says(
    tmp_path, dtype, output, saved
):
    twins = sandwich(tmp_path, nn.Tanh, SEQUENCE)
    twins.module.to(dtype)
    twins.inputs["x"] = twins.inputs["x"].to(dtype)
    ours = twins.export().troupe_losses(output_dtype=output)
    assert ours == pytest.approx(twins.pytorch_losses(), abs=1e-4)

    stored = onnx.load(tmp_path / "run/model.onnx").graph.initializer
    assert len(stored) == 4
    for tensor in stored:
        got = torch.frombuffer(bytearray(tensor.raw_data), dtype=saved)
        expected = twins.module.get_parameter(tensor.name).flatten()
        assert got.float().allclose(expected, torch.finfo(saved).eps, atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "gates", "settings"),
    [
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
        ("GRU", 3, {"clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 1}),
        (
            "GRU",
            3,
            {
                "activations": ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
        ("RNN", 1, {"clip": 0.7}),
    ],
)
def test_a_recurrent_layer_gives_what_onnxruntime_gives(
    tmp_path, operator, gates, settings
):
    """ONNX's own cases have no unequal lengths, clipping or unusual activations."""
    random = np.random.default_rng(0)
    shapes = {
        "w": [2, gates * 4, 3],
        "r": [2, gates * 4, 4],
        "b": [2, gates * 8],
        "p": [2, 12],
    }
    weights = [
        numpy_helper.from_array(random.standard_normal(shape, np.float32), name)
        for name, shape in shapes.items()
    ]
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        layer (float[n, 5, 3] x, int32[n] lengths) => (float[n, 6, 2, 4] y) <int64[1] zero = {{0}}> {{
            steps = Transpose <perm = [1, 0, 2]> (x)
            all, last = {operator} <hidden_size = 4, direction = "bidirectional">
                (steps, w, r, b, lengths {', "", "", p' if operator == "LSTM" else ""})
            one = Unsqueeze (last, zero)
            both = Concat <axis = 0> (all, one)
            y = Transpose <perm = [2, 0, 1, 3]> (both)
        }}
    """)
    model.graph.initializer.extend(weights)
    attributes = (onnx.helper.make_attribute(*x) for x in settings.items())
    model.graph.node[1].attribute.extend(attributes)
    onnx.save(model, tmp_path / "model.onnx")

    x = torch.from_numpy(random.standard_normal((4, 5, 3), np.float32))
    inputs = {"x": x, "lengths": torch.tensor([5, 1, 3, 4], dtype=torch.int32)}
    twins = Twins(tmp_path, None, inputs, None, 0.1, "mse", 2)
    twins.labels = twins.onnxruntime_output("model.onnx")
    assert twins.troupe_losses()[0] < 1e-10
