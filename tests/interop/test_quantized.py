"""4-bit bases, rsLoRA and DoRA, against bitsandbytes and peft on the CPU."""

import json
import os
import subprocess
from pathlib import Path

import onnx
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

JOB = """
model.path = "model"
data = { train = "train.safetensors", eval = "held.safetensors", shuffle = false }
train = { steps = 3, batch_size = 4 }
optimizer = { kind = "sgd", lr = 0.3, momentum = 0.0, weight_decay = 0.0, clip_norm = 1.0 }
pipeline.devices = ["cpu"]
metrics.listen = "off"
"""
# The widest matrices have more than the 256 blocks that share a nested scale.
CONFIGS = {
    "qwen2": {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 16}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
}
NF4 = {"bnb_4bit_quant_type": "nf4"}
ROWS = torch.randint(50, (16, 12), generator=torch.Generator().manual_seed(0))
BATCHES, HELD_OUT = ROWS[:12].split(4), ROWS[12:]


def train(folder, *settings):
    """Gives each step's record."""
    command = [Path(os.environ["TROUPE_BINARY"]).absolute(), "train", "job.toml"]
    command += ["--out", "run", *(x for pair in settings for x in ("--set", pair))]
    done = subprocess.run(command, check=False, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    return log(folder / "run/metrics.jsonl")


def log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def project(folder, family, dtype=torch.float32):
    torch.manual_seed(0)
    tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(family, **tokens, **CONFIGS[family])
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder / "model")
    (folder / "job.toml").write_text(JOB)
    for name, ids in [("train", ROWS[:12]), ("held", HELD_OUT)]:
        columns = {"input_ids": ids.clone(), "labels": ids.clone()}
        save_file(columns, folder / f"{name}.safetensors")


def load(path, four_bit=None):
    options = {"dtype": torch.float32, "device_map": "cpu"}
    if four_bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, **four_bit
        )
    return AutoModelForCausalLM.from_pretrained(path, **options)


@torch.no_grad()
def held_out_loss(model):
    # In eval(), bitsandbytes computes in bf16 on some CPUs. These models have no dropout.
    return model.train()(input_ids=HELD_OUT, labels=HELD_OUT).loss.item()


def assert_has_values_of(saved, model, family):
    """The `saved` weights must be bit for bit those that the 4-bit `model` stands for."""
    layers = {k: x for k, x in model.named_modules() if isinstance(x, Linear4bit)}
    assert layers
    for name, layer in layers.items():
        values = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert torch.equal(
            saved[f"{name}.weight"], values.T if family == "gpt2" else values
        )


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nf4_gives_the_values_of_bitsandbytes(tmp_path, family, dtype):
    project(tmp_path, family, dtype)
    train(tmp_path, "model.quantize=nf4", "lora.rank=2", "optimizer.lr=0")
    saved = load_file(tmp_path / "run/model/model.safetensors")
    assert_has_values_of(saved, load(tmp_path / "model", NF4), family)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_4_bit_checkpoint_gives_the_values_of_bitsandbytes(
    tmp_path, family, kind, nested
):
    project(tmp_path, family)
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    model = load(tmp_path / "model", options)
    model.save_pretrained(tmp_path / "packed", max_shard_size="50KB")
    train(tmp_path, "model.path=packed", "lora.rank=2", "optimizer.lr=0")
    merged = load(tmp_path / "run/model")
    assert not hasattr(merged.config, "quantization_config")
    assert_has_values_of(merged.state_dict(), model, family)


def test_a_checkpoint_with_larger_blocks_is_read(tmp_path):
    project(tmp_path, "qwen2")
    model = load(tmp_path / "model", NF4)
    for layer in filter(lambda x: isinstance(x, Linear4bit), model.modules()):
        values = torch.randn(layer.weight.quant_state.shape) / 20
        packed = quantize_4bit(values, blocksize=256, quant_type="nf4")
        layer.weight.data, layer.weight.quant_state = packed
    model.save_pretrained(tmp_path / "packed")
    train(tmp_path, "model.path=packed", "lora.rank=2", "optimizer.lr=0")
    saved = load_file(tmp_path / "run/model/model.safetensors")
    assert_has_values_of(saved, model, "qwen2")


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("variant", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_three_steps_follow_peft_on_its_4_bit_model(tmp_path, family, variant):
    project(tmp_path, family)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **variant)
    model = get_peft_model(load(tmp_path / "model", NF4), config).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data += 0.02 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "start")
    steps = train(tmp_path, "model.quantize=nf4", "lora.from=start")

    optimizer = torch.optim.SGD(weights, lr=0.3)
    for step, ids in zip(steps, BATCHES, strict=True):
        loss = model(input_ids=ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    saved = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    torch.testing.assert_close(saved, get_peft_model_state_dict(model))


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    ("four_bit", "settings"),
    [
        (NF4, []),
        (None, ["lora.rslora=true"]),
        (None, ["lora.dora=true"]),
        (NF4, ["lora.rslora=true", "lora.dora=true"]),
    ],
)
def test_peft_and_transformers_get_the_reported_loss(
    tmp_path, family, four_bit, settings
):
    project(tmp_path, family)
    quantize = ["model.quantize=nf4"] if four_bit else []
    train(tmp_path, "lora.rank=4", *quantize, *settings)
    reported = log(tmp_path / "run/eval.jsonl")[-1]["loss"]
    base = load(tmp_path / "model", four_bit)
    assert held_out_loss(base) != pytest.approx(reported, abs=1e-3)
    adapted = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    for model in (adapted, load(tmp_path / "run/model")):
        assert held_out_loss(model) == pytest.approx(reported, abs=1e-5)


def test_dora_drops_what_peft_drops(tmp_path):
    """One input is not zero, so a step has one of two losses, whatever its mask."""
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False))
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        net (float[rows, 4] x) => (float[rows, 3] y) { y = Gemm <transB = 1> (x, w) }
    """)
    graph.graph.node[0].input[1] = "0.weight"
    weight = onnx.numpy_helper.from_array(base[0].weight.detach().numpy(), "0.weight")
    graph.graph.initializer.append(weight)
    onnx.save(graph, tmp_path / "model.onnx")

    config = LoraConfig(r=2, target_modules=["0"], lora_dropout=0.5, use_dora=True)
    model = get_peft_model(base, config).train()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "start")
    x, labels = torch.tensor([[0.0, 2.0, 0.0, 0.0]]), torch.randn(1, 3)
    theirs = {torch.nn.functional.mse_loss(model(x), labels).item() for _ in range(30)}

    save_file({"x": x, "labels": labels}, tmp_path / "train.safetensors")
    (tmp_path / "job.toml").write_text(JOB.replace('eval = "held.safetensors", ', ""))
    still = ["train.steps=30", "train.batch_size=1", "optimizer.lr=0"]
    steps = train(tmp_path, "model.path=model.onnx", "lora.from=start", *still)
    ours = {step["loss"] for step in steps}
    assert len(theirs) == 2
    assert sorted(ours) == pytest.approx(sorted(theirs), rel=1e-5)
