"""What PyTorch means in training and ONNX cannot say, but dynamo's metadata records."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from twins import Twins

ROWS = 8


class Formula(nn.Module):
    """A module whose forward pass is `formula(self, x)`, with these layers and buffers."""

    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x):
        return self.formula(self, x)


class Evaluating(nn.Sequential):
    """Layers that stay in `eval()` while the rest of the model trains."""

    def train(self, mode=True):
        return super().train(False)


def linear():
    return nn.Linear(4, 4)


def around(layer):
    return nn.Sequential(linear(), layer, nn.Tanh(), linear())


def simsiam(m, x):
    one, two = m.encoder(x), m.encoder(x.flip(1))
    p, q = m.predictor(one), m.predictor(two)
    return p * functional.normalize(two.detach()) + q * one.detach()


def straight_through(m, x):
    h = m.a(x) * 3
    return m.b(h + (h.round() - h).detach())


def detached_weight(m, x):
    h = m.a(x).tanh()
    return functional.linear(h, m.a.weight.detach()) + h * h.detach()


def teacher(m, x):
    with torch.no_grad():
        target = m.a(x.flip(1)).tanh()
    return m.a(x) + 2 * target


def full_precision(m, x):
    with torch.autocast("cpu", enabled=False):
        h = m.a(x).tanh()
    return m.b(h)


def moving_teacher(m, x):
    with torch.no_grad():
        m.average.mul_(0.5).add_(m.a.weight, alpha=0.5)
    return m.a(x) + functional.linear(x, m.average).tanh()


def centred(m, x):
    h = m.a(x)
    m.centre.mul_(0.5).add_(h.detach().mean(0) * 0.5)
    return h - m.centre


def warming_up(m, x):
    m.count += 1
    return m.a(x) * (m.count / 4)


def stashed(m, x):
    h = m.a(x)
    m.last = h.mean(0)
    return h - m.last / 2


def centred_late(m, x):
    h = m.a(x)
    y = h - m.centre
    m.centre.mul_(0.5).add_(h.detach().mean(0) * 0.5)
    return y


def frozen_norm():
    norm = nn.BatchNorm1d(4)
    norm.running_mean.normal_()
    return nn.Sequential(around(Evaluating(norm)), nn.BatchNorm1d(4))


GRADIENTS = {
    "SimSiam": lambda: Formula(simsiam, encoder=linear(), predictor=linear()),
    "straight-through": lambda: Formula(straight_through, a=linear(), b=linear()),
    "a detached weight": lambda: Formula(detached_weight, a=linear()),
    "a norm in eval": frozen_norm,
}
MODULES = GRADIENTS | {
    "a norm with no statistics": lambda: around(
        nn.BatchNorm1d(4, track_running_stats=False)
    ),
    "dropout in eval": lambda: around(Evaluating(nn.Dropout(0.5))),
    "a constant buffer": lambda: Formula(
        lambda m, x: m.a(x) * m.gain, a=linear(), gain=torch.randn(4)
    ),
    "a buffer that is only written": lambda: Formula(
        stashed, a=linear(), last=torch.zeros(4)
    ),
}
STATEFUL = {
    "a moving teacher": lambda: Formula(
        moving_teacher, a=linear(), average=torch.randn(4, 4)
    ),
    "a moving centre": lambda: Formula(centred, a=linear(), centre=torch.ones(4)),
    "a counter": lambda: Formula(warming_up, a=linear(), count=torch.tensor(0)),
    "spectral norm": lambda: around(nn.utils.parametrizations.spectral_norm(linear())),
    "the older spectral norm": lambda: around(nn.utils.spectral_norm(linear())),
}


def twins(folder, make, x=None, **options):
    torch.manual_seed(0)
    module = make()
    inputs = {
        "input" if isinstance(module, nn.Sequential) else "x": torch.randn(ROWS, 4)
    }
    inputs = inputs if x is None else dict.fromkeys(inputs, x)
    options = {"loss": "mse", "micro_batch_size": ROWS} | options
    return Twins(folder, module, inputs, torch.randn(ROWS, 4), 0.2, **options)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_in_pytorch(tmp_path, name):
    twins(tmp_path, MODULES[name]).export().assert_agree(tolerance=2e-5)


@pytest.mark.parametrize("name", ["SimSiam", "straight-through"])
def test_a_detach_survives_the_optimizer(tmp_path, name):
    twins(tmp_path, GRADIENTS[name]).export(optimize=True).assert_agree(tolerance=2e-5)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_mutated_buffer_moves_as_in_pytorch(tmp_path, name):
    rows = ROWS if name == "a moving centre" else 3
    pair = twins(tmp_path, STATEFUL[name], micro_batch_size=rows).export()
    assert pair.troupe_losses() == pytest.approx(pair.pytorch_losses(), abs=2e-5)
    # The file is the forward pass of training, which reads the buffers and moves them.
    expected = pair.pytorch_output().detach()
    got = pair.onnxruntime_output("run/model.onnx")
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("formula", "no_grad"), [(teacher, "true"), (full_precision, "false")]
)
def test_the_job_says_what_a_block_was(tmp_path, formula, no_grad):
    pair = twins(tmp_path, lambda: Formula(formula, a=linear(), b=linear())).export()
    with pytest.raises(AssertionError, match="no_grad = true"):
        pair.troupe_losses()
    pair.settings = f"model.no_grad = {no_grad}"
    pair.assert_agree(tolerance=2e-5)


def bag(m, ids):
    return m.table(ids).sum(1).tanh()


def tied_head(m, ids):
    return functional.linear(bag(m, ids), m.table.weight)


IDS = torch.arange(ROWS * 3).reshape(ROWS, 3) ** 2 % 7 % 4


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (bag, {"padding_idx": -2}),
        (bag, {"padding_idx": 0, "scale_grad_by_freq": True}),
        (tied_head, {"padding_idx": 1}),
    ],
)
def test_an_embedding_keeps_its_options(tmp_path, formula, options):
    make = lambda: Formula(formula, table=nn.Embedding(4, 4, **options))
    twins(tmp_path, make, IDS).export().assert_agree(tolerance=2e-5)


def test_what_cannot_be_followed_is_refused(tmp_path):
    bounded = lambda: Formula(bag, table=nn.Embedding(4, 4, max_norm=1.0))
    late = lambda: Formula(centred_late, a=linear(), centre=torch.ones(4))
    for make, x, words in [(bounded, IDS, "max_norm"), (late, None, "model.freeze")]:
        with pytest.raises(AssertionError, match=words):
            twins(tmp_path, make, x).export().troupe_losses()


class OwnLoss(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.a = linear()
        self.loss = nn.CrossEntropyLoss(
            torch.rand(4), ignore_index=2, reduction=reduction, label_smoothing=0.3
        )

    def forward(self, x, y):
        return self.loss(self.a(x), y).mean()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_smoothing_goes_with_weights_and_ignored_labels(tmp_path, reduction):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(ROWS, 4), "y": torch.arange(ROWS) % 4}
    pair = Twins(
        tmp_path, OwnLoss(reduction), inputs, inputs["y"].clone(), 0.2, "output", 3
    )
    pair.export()
    assert pair.troupe_losses() == pytest.approx(pair.pytorch_losses(), abs=2e-5)


@pytest.mark.parametrize("opset", range(7, 14))
def test_a_small_cnn_trains_at_each_old_opset(tmp_path, opset):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 3, 3),
        nn.BatchNorm2d(3),
        nn.ReflectionPad2d(1),
        nn.AvgPool2d(2, 1, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ConstantPad2d((1, 0, 0, 2), 0.5),
        nn.ReplicationPad2d(1),
        nn.ReLU6(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, 4),
    ]
    inputs = {"input": torch.randn(ROWS, 2, 6, 6)}
    labels = torch.arange(ROWS) % 3
    pair = Twins(
        tmp_path, nn.Sequential(*layers), inputs, labels, 0.2, micro_batch_size=ROWS
    )
    pair.export(dynamo=False, opset_version=opset)
    # Tracing moved the running statistics once before they were written.
    pair.pytorch_output()
    pair.assert_agree(tolerance=2e-5)
