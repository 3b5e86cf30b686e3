"""Writes the cases in tests/hub/cases: tiny models, and what transformers and peft make of them.

    python tests/hub/generate.py [CASE ...]

A case holds a model folder, perhaps an adapter to start from, 40 rows of tokens and a
job. Its answers come from five steps of 8 rows in float64: expected.json has each step's
loss and gradient norm and the final loss on all rows, and expected.safetensors has the
tensors that changed. A 4-bit base is trained on as the floats that bitsandbytes makes of it.

The name `codes` writes tests/hub/codes.safetensors, with bitsandbytes' codes of some tensors.
"""

import json
import shutil
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, get_4bit_type, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

STEPS, BATCH_SIZE, LENGTH, VOCABULARY, IGNORE = 5, 8, 16, 40, -100
LOSS_TOLERANCE = 1e-4
CLIP_NORM = 2.0
# A third of the tolerance for a weight's update in bf16. Where PyTorch's own autocast
# strays further, training is too chaotic for a test to mean anything.
AUTOCAST_LIMIT = 0.1

Json = dict[str, Any]
Tensors = dict[str, Tensor]

SGD = {"kind": "sgd", "lr": 0.03, "momentum": 0.9, "weight_decay": 0.0}
ADAMW = {"kind": "adamw", "lr": 1e-3, "eps": 1e-6, "weight_decay": 0.01}


@dataclass(frozen=True)
class Case:
    """`config` is written as it stands, so absent keys test the defaults."""

    config: Json
    # Changes to the config, each of which must move a loss well past the tolerance.
    unlike: list[Json] = field(default_factory=list)
    dtype: torch.dtype = torch.float32
    # The side on which rows are padded, if they are.
    padding: str | None = None
    # As old checkpoints are: with buffers, a tied head twice, and no "transformer.".
    legacy: bool = False
    shard_size: str = "1GB"
    lora: Json | None = None
    # Options of BitsAndBytesConfig, for a base in 4 bits.
    four_bit: Json | None = None
    # Whether the folder holds those 4 bits, and the job does not ask for them.
    is_saved_quantized: bool = False
    optimizer: Json = field(default_factory=SGD.copy)


def decoder(family: str, **keys: Any) -> Json:
    """The config of Llama or a relative. Heads have size 8, which suits cuDNN."""
    return {
        "model_type": family,
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        **keys,
    }


def gpt2(**keys: Any) -> Json:
    """The config of a GPT-2 without dropout."""
    return {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_embd": 16,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 20,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        **keys,
    }


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
GROUPS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
FULL = {"layer_types": ["full_attention"] * 2}
SLIDING = {"layer_types": ["sliding_attention"] * 2}
NF4 = {"bnb_4bit_quant_type": "nf4"}
ALL_LINEAR = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}

CASES = {
    "llama2": Case(
        decoder("llama", num_key_value_heads=None, rope_scaling=None, pad_token_id=2),
        dtype=torch.float16,
        legacy=True,
    ),
    "llama3": Case(
        decoder("llama", **GROUPS, rope_theta=500000.0, rope_scaling=LLAMA3_ROPE),
        unlike=[{"rope_theta": 10000.0}, {"rope_scaling": None}],
        dtype=torch.bfloat16,
        shard_size="6KB",
    ),
    "llama3_v5": Case(
        decoder(
            "llama",
            rope_parameters={**LLAMA3_ROPE, "rope_theta": 500000.0},
            tie_word_embeddings=True,
            rms_norm_eps=0.01,
        ),
        unlike=[{"rope_parameters": LLAMA3_ROPE}, {"rms_norm_eps": 1e-6}],
        optimizer=ADAMW,
    ),
    "llama_biased": Case(
        decoder(
            "llama",
            rope_scaling={"type": "linear", "factor": 4.0},
            attention_bias=True,
            mlp_bias=True,
            hidden_act="gelu",
        ),
        unlike=[{"rope_scaling": None}, {"hidden_act": "silu"}],
        padding="left",
        optimizer=SGD | {"lr": 0.01},
    ),
    "mistral": Case(
        decoder("mistral", sliding_window=4),
        unlike=[{"sliding_window": 3}, {"sliding_window": 5}],
    ),
    "mistral_mixed": Case(
        decoder(
            "mistral",
            head_dim=8,
            sliding_window=4,
            layer_types=["sliding_attention", "full_attention"],
        ),
        unlike=[FULL, SLIDING],
        padding="left",
    ),
    "qwen2": Case(
        decoder(
            "qwen2",
            use_sliding_window=True,
            sliding_window=4,
            max_window_layers=1,
            rope_scaling={
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            },
            max_position_embeddings=1024,
        ),
        unlike=[FULL, SLIDING, {"rope_scaling": None}],
        padding="right",
    ),
    "qwen3": Case(
        decoder(
            "qwen3",
            **GROUPS,
            sliding_window=4,
            max_window_layers=0,
            tie_word_embeddings=True,
            max_position_embeddings=512,
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 8.0,
                "original_max_position_embeddings": 64,
                "beta_fast": 8.0,
                "beta_slow": 0.5,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
                "truncate": False,
            },
        ),
        unlike=[{"use_sliding_window": True}, {"rope_parameters": None}],
    ),
    "gpt2": Case(gpt2(), legacy=True, padding="left"),
    "gpt2_scaled": Case(
        gpt2(
            n_inner=24,
            scale_attn_weights=False,
            scale_attn_by_inverse_layer_idx=True,
            activation_function="relu2",
            tie_word_embeddings=False,
        ),
        unlike=[
            {"scale_attn_weights": True},
            {"scale_attn_by_inverse_layer_idx": False},
        ],
        optimizer=SGD | {"lr": 0.01},
    ),
    "lora_llama": Case(
        decoder("llama", tie_word_embeddings=True),
        lora={"r": 4, "lora_alpha": 12, "target_modules": "all-linear"},
        dtype=torch.bfloat16,
    ),
    "lora_qwen2": Case(
        decoder("qwen2"),
        lora={"r": 2, "lora_alpha": 1, "target_modules": ["q_proj", "v_proj"]},
        optimizer=ADAMW,
    ),
    "lora_gpt2": Case(
        gpt2(n_inner=24),
        lora={
            "r": 4,
            "lora_alpha": 8,
            "target_modules": ["c_attn", "c_proj"],
            "fan_in_fan_out": True,
        },
        legacy=True,
    ),
    "dora_qwen2": Case(decoder("qwen2"), lora=ALL_LINEAR | {"use_dora": True}),
    "nf4_llama": Case(
        decoder("llama"), lora=ALL_LINEAR, four_bit=NF4, dtype=torch.bfloat16
    ),
    "nf4_dora_gpt2": Case(
        gpt2(n_inner=24),
        lora=ALL_LINEAR
        | {"use_dora": True, "use_rslora": True, "fan_in_fan_out": True},
        four_bit=NF4,
        optimizer=SGD | {"lr": 0.01},
    ),
    "saved_nf4_llama": Case(
        decoder("llama"),
        lora=ALL_LINEAR | {"use_rslora": True},
        four_bit={
            **NF4,
            "bnb_4bit_use_double_quant": True,
            "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"],
        },
        is_saved_quantized=True,
        shard_size="12KB",
        optimizer=SGD | {"lr": 0.01},
    ),
    "saved_fp4_gpt2": Case(
        gpt2(n_inner=24),
        lora={"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True},
        four_bit={"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
        is_saved_quantized=True,
        optimizer=SGD | {"lr": 0.01},
    ),
}


def randomise(model: Any) -> None:
    """Gives the trained weights values at which each of them matters."""
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if "lora_magnitude_vector" in name:
            weight.data *= torch.empty_like(weight).uniform_(0.7, 1.3)
        elif "lora_" in name:
            weight.data.normal_(0.0, 0.1)
        elif weight.ndim > 1:
            weight.data.normal_(0.0, 0.25)
        elif name.endswith("bias"):
            weight.data.normal_(0.0, 0.1)
        else:
            weight.data.uniform_(0.7, 1.3)


def write_model(case: Case, folder: Path) -> None:
    """Saves random weights under the case's own config."""
    folder.mkdir(parents=True)
    text = json.dumps(case.config, indent=2) + "\n"
    (folder / "config.json").write_text(text)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    randomise(model)
    model.to(case.dtype).save_pretrained(folder, max_shard_size=case.shard_size)
    (folder / "config.json").write_text(text)
    (folder / "generation_config.json").unlink()
    if case.legacy:
        state = model.state_dict().items()
        tensors = {k.removeprefix("transformer."): v.clone() for k, v in state}
        if case.config["model_type"] == "gpt2":
            tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4).tril()
            tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
        else:
            tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def in_four_bits(case: Case, folder: Path) -> Any:
    """The model in `folder`, as transformers quantises it."""
    options = BitsAndBytesConfig(load_in_4bit=True, **case.four_bit or {})
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=options, dtype=torch.float32, device_map="cpu"
    )


def dequantize(case: Case, model: Any, folder: Path) -> None:
    """Gives `model` the values that its weights in `folder` have in 4 bits."""
    for name, packed in in_four_bits(case, folder).named_parameters():
        if hasattr(packed, "quant_state"):
            values = dequantize_4bit(packed.data, packed.quant_state)
            is_transposed = case.config["model_type"] == "gpt2"
            model.get_parameter(name).data = values.T if is_transposed else values


def replace_with_four_bits(case: Case, folder: Path) -> None:
    """Saves the model in `folder` again, quantised."""
    with TemporaryDirectory() as scratch:
        model = in_four_bits(case, folder)
        model.save_pretrained(scratch, max_shard_size=case.shard_size)
        shutil.rmtree(folder)
        shutil.copytree(scratch, folder)
    (folder / "generation_config.json").unlink()


def write_adapter(lora: Json, folder: Path) -> None:
    """Saves an adapter with no zero matrix, so that both factors have gradients at once."""
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **lora))
    randomise(model)
    model.save_pretrained(folder / "adapter")
    (folder / "adapter/README.md").unlink()
    path = folder / "adapter/adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": "model"}
    config["target_modules"].sort()
    path.write_text(json.dumps(config, indent=2) + "\n")


def make_rows(padding: str | None) -> Tensors:
    """Random tokens. Neither padding nor the first token after it is a target."""
    ids = torch.randint(VOCABULARY, (STEPS * BATCH_SIZE, LENGTH))
    if padding is None:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (len(ids), 1))
    mask = mask.flip(1) if padding == "left" else mask
    labels = ids.where(mask & mask.roll(1, 1), IGNORE)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def loss_of(model: Any, rows: Tensors) -> Tensor:
    """transformers' own loss, which it would compute in float32."""
    logits = model(**{k: v for k, v in rows.items() if k != "labels"}).logits
    targets = rows["labels"][:, 1:].flatten()
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets)


def train(
    case: Case, folder: Path, rows: Tensors, change: Json, autocast: bool = False
) -> tuple[Json, Any]:
    """The figures of five steps, and the trained model."""
    with TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(case.config | change))
        config = AutoConfig.from_pretrained(scratch)
    model = AutoModelForCausalLM.from_pretrained(folder / "model", config=config)
    if case.four_bit:
        dequantize(case, model.float(), folder / "model")
    if case.lora:
        model = PeftModel.from_pretrained(
            model.float(), folder / "adapter", is_trainable=True
        )
    model.to(torch.float32 if autocast else torch.float64)
    weights = [x for x in model.train().parameters() if x.requires_grad]
    settings = dict(case.optimizer)
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings.pop("kind")]
    optimizer = kind(weights, **settings)
    figures: Json = {"loss": [], "grad_norm": []}
    for start in range(0, STEPS * BATCH_SIZE, BATCH_SIZE):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, {k: v[start:][:BATCH_SIZE] for k, v in rows.items()})
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM)
        optimizer.step()
        figures["loss"].append(loss.item())
        figures["grad_norm"].append(norm.item())
    figures["final_loss"] = loss_of(model, rows).item()
    return figures, model


def changed_tensors(case: Case, model: Any) -> Tensors:
    """All weights or, with LoRA, the adapter's and the merged ones."""
    if not case.lora:
        return dict(model.named_parameters())
    tensors: Tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    merged = model.merge_and_unload()
    for name in list(tensors):
        base = name.removeprefix("base_model.model.").split(".lora_")[0] + ".weight"
        tensors[base] = merged.get_parameter(base)
    return tensors


def job(case: Case) -> str:
    """The job file."""
    tables: dict[str, Json] = {
        "model": {"path": "model"},
        "data": {"train": "train.safetensors", "shuffle": False},
        "train": {
            "steps": STEPS,
            "batch_size": BATCH_SIZE,
            "micro_batch_size": 2,
            "precision": "f32",
        },
        "optimizer": case.optimizer | {"clip_norm": CLIP_NORM},
    }
    if case.lora:
        tables["lora"] = {"from": "adapter"}
    if case.four_bit and not case.is_saved_quantized:
        tables["model"]["quantize"] = case.four_bit["bnb_4bit_quant_type"]
    return "\n".join(
        f"[{table}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items())
        for table, keys in tables.items()
    )


def generate(name: str, case: Case) -> None:
    """Writes one case's folder."""
    torch.manual_seed(zlib.crc32(name.encode()))
    folder = Path(__file__).parent / "cases" / name
    shutil.rmtree(folder, ignore_errors=True)
    write_model(case, folder / "model")
    if case.lora:
        write_adapter(case.lora, folder)
    rows = make_rows(case.padding)
    figures, model = train(case, folder, rows, {})
    for change in case.unlike:
        others = train(case, folder, rows, change)[0]["loss"]
        gap = max(abs(a / b - 1) for a, b in zip(others, figures["loss"], strict=True))
        if gap < 5 * LOSS_TOLERANCE:
            raise ValueError(f"{name} cannot tell its config from one with {change}")

    if case.optimizer["kind"] == "sgd" and not case.lora:
        rounded = train(case, folder, rows, {}, autocast=True)[1]
        start = AutoModelForCausalLM.from_pretrained(folder / "model")
        for key, want in model.named_parameters():
            gap, update = (want.dist(x.get_parameter(key)) for x in (rounded, start))
            if gap > AUTOCAST_LIMIT * update + 5e-5:
                raise ValueError(f"{name} is too sensitive to rounding, in {key}")

    changed = changed_tensors(case, model).items()
    tensors = {k: v.detach().float().contiguous() for k, v in changed}
    save_file(tensors, folder / "expected.safetensors")
    save_file(
        {k: v.to(torch.int8) for k, v in rows.items()}, folder / "train.safetensors"
    )
    (folder / "expected.json").write_text(json.dumps(figures, indent=2) + "\n")
    (folder / "job.toml").write_text(job(case))
    if case.is_saved_quantized:
        replace_with_four_bits(case, folder / "model")


def write_codes() -> None:
    """Writes tensors that are awkward to quantise, each with its NF4 codes and scales."""
    torch.manual_seed(0)
    codebook = get_4bit_type("nf4", "cpu")
    midpoints = (codebook[1:] + codebook[:-1]) / 2
    beside = [midpoints.nextafter(torch.tensor(end)) for end in (-1.0, 1.0)]
    edges = torch.cat([codebook, midpoints, *beside, torch.zeros(3)])
    samples = {
        "bf16": torch.randn(24, 40).bfloat16(),
        "f16": torch.randn(5, 30).half(),
        "odd": torch.randn(7, 19),
        "edges": edges * torch.tensor([[1.0], [0.0], [0.37], [3e-30], [7e20]]),
        "short_edges": edges[:61] * 0.37,
    }
    tensors = {}
    for name, values in samples.items():
        codes, state = quantize_4bit(values, blocksize=64, quant_type="nf4")
        tensors[f"{name}.values"] = values
        tensors[f"{name}.codes"] = codes
        tensors[f"{name}.scales"] = state.absmax
    save_file(tensors, Path(__file__).with_name("codes.safetensors"))


if __name__ == "__main__":
    for chosen in sys.argv[1:] or [*CASES, "codes"]:
        if chosen == "codes":
            write_codes()
        else:
            generate(chosen, CASES[chosen])
