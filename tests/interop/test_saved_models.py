"""What a run saves, as transformers, peft and onnxruntime load it. The models are tiny."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures/chat-model"
JOB = """
model.path = "model"
data = { train = "train.jsonl", eval = "held.jsonl", cache = "tokens" }
train = { steps = 60, batch_size = 1 }
optimizer.lr = 0.01
pipeline.devices = ["cpu"]
metrics.listen = "off"
"""
ANSWER = "<no> six"
NEW_TOKENS = "model.new_tokens=['<yes>', '<no>']"


def train(folder, *settings):
    """Gives the last evaluation loss."""
    command = [Path(os.environ["TROUPE_BINARY"]).absolute(), "train", "job.toml"]
    command += ["--out", "run", *(x for pair in settings for x in ("--set", pair))]
    done = subprocess.run(command, check=False, cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "run/eval.jsonl").read_text().splitlines()[-1])["loss"]


def chat(question):
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": ANSWER},
    ]


def base_model(folder, *, tied=False, rows=384):
    """The tiny chat model, whose configs stop at another token than ends its turns."""
    model = AutoModelForCausalLM.from_pretrained(FIXTURE)
    model.resize_token_embeddings(rows)
    model.config.tie_word_embeddings = tied
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.config.eos_token_id = 256
    model.save_pretrained(folder / "model")
    (folder / "model/generation_config.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(FIXTURE, eos_token="<s>", pad_token="<s>")
    tokenizer.save_pretrained(folder / "model")
    (folder / "job.toml").write_text(JOB)
    for name, question in [("train", "When?"), ("held", "When!")]:
        (folder / f"{name}.jsonl").write_text(json.dumps({"messages": chat(question)}))


def prompt(tokenizer, question):
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(chat(question)[:1], **options)["input_ids"]


@torch.no_grad()
def held_out_loss(model, tokenizer):
    ids = tokenizer.apply_chat_template(chat("When!"), return_tensors="pt")["input_ids"]
    labels = ids.clone()
    labels[:, : prompt(tokenizer, "When!").shape[1]] = -100
    return model.eval()(input_ids=ids, labels=labels).loss.item()


def test_a_base_model_that_was_tuned_on_chats_stops_when_served(tmp_path):
    base_model(tmp_path)
    train(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    asked = prompt(tokenizer, "When?")
    said = model.generate(asked, max_new_tokens=24)[0, asked.shape[1] :]
    assert tokenizer.decode(said) == f"{ANSWER}<|end|>"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (384, []),
        (384, ["model.unfreeze=['lm_head.*', '*norm.weight', '*.q_proj.weight']"]),
        (384, [NEW_TOKENS]),
        (261, [NEW_TOKENS]),
        (261, [NEW_TOKENS, "model.unfreeze=['*embed*']"]),
    ],
)
def test_peft_and_transformers_get_the_reported_loss(tmp_path, tied, rows, settings):
    base_model(tmp_path, tied=tied, rows=rows)
    reported = train(tmp_path, "lora.rank=4", "train.steps=5", *settings)
    for kind, output in [
        (AutoModelForCausalLM, tmp_path / "run/model"),
        (AutoPeftModelForCausalLM, tmp_path / "run/adapter"),
    ]:
        tokenizer = AutoTokenizer.from_pretrained(output)
        loss = held_out_loss(kind.from_pretrained(output), tokenizer)
        assert loss == pytest.approx(reported, abs=1e-4)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("grows", "options"),
    [
        (False, {"trainable_token_indices": [260, 257]}),
        (True, {"trainable_token_indices": [261, 262]}),
        (True, {}),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"modules_to_save": ["norm"]}),
    ],
)
def test_an_adapter_from_peft_starts_at_its_loss(tmp_path, tied, grows, options):
    torch.manual_seed(0)
    base_model(tmp_path, tied=tied, rows=261)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    if grows:
        tokenizer.add_tokens(["<yes>", "<no>"])
        model.resize_token_embeddings(len(tokenizer))
    config = LoraConfig(task_type="CAUSAL_LM", ensure_weight_tying=tied, **options)
    model = get_peft_model(model, config)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.1 * torch.randn_like(weight)
    for saved in (model, tokenizer):
        saved.save_pretrained(tmp_path / "start")

    loss = train(tmp_path, "lora.from=start", "train.steps=1", "optimizer.lr=0")
    assert loss == pytest.approx(held_out_loss(model, tokenizer), abs=1e-4)
    again = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert loss == pytest.approx(held_out_loss(again, tokenizer), abs=1e-4)


@pytest.mark.parametrize(
    ("source", "dtype"), [("f16", "auto"), ("f32", "f16"), ("f32", "bf16")]
)
def test_onnxruntime_runs_a_file_that_is_saved_in_another_type(tmp_path, source, dtype):
    kind, numbers = {"f16": (10, np.float16), "f32": (1, np.float32)}[source]
    name = "float16" if source == "f16" else "float"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        net ({name}[rows, 8] x) => ({name}[rows, 1] y) {{
            product = MatMul(x, w)
            one = Constant <value = float {{1}}> ()
            factor = Cast <to = {kind}> (one)
            y = Mul(product, factor)
        }}
    """)
    ones = np.ones((8, 1), numbers)
    model.graph.initializer.append(onnx.numpy_helper.from_array(ones, "w"))
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "model.onnx")
    x = np.tile(np.array([64, -64], np.float32), (4, 4))
    for part, rows in [("train", 4), ("held", 2)]:
        labels = np.full((rows, 1), 2, np.float32)
        save_file({"x": x[:rows], "labels": labels}, tmp_path / f"{part}.safetensors")
    job = JOB.replace(".jsonl", ".safetensors").replace(', cache = "tokens"', "")
    (tmp_path / "job.toml").write_text(job.replace('"model"', '"model.onnx"'))

    # One step of Adam moves each weight by the rate: too little for f16, or exact in bf16.
    rate = 1e-4 if dtype == "auto" else 2**-7
    settings = ["train.steps=1", "optimizer.kind=adam", f"optimizer.lr={rate}"]
    reported = train(tmp_path, *settings, "data.overlap=keep", f"output.dtype={dtype}")
    saved = tmp_path / "run/model.onnx"
    onnx.checker.check_model(saved, full_check=True)
    (weight,) = onnx.load(saved).graph.initializer
    assert weight.data_type == {"auto": 1, "f16": 10, "bf16": 16}[dtype]
    (y,) = onnxruntime.InferenceSession(saved).run(None, {"x": x.astype(numbers)})
    assert y.dtype == numbers
    assert np.mean((y.astype(float) - 2) ** 2) == pytest.approx(reported, abs=1e-3)
