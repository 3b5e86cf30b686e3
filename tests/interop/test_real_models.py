"""troupe against transformers and peft, on models from the hub. `./run` runs these."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_MODEL = "openai-community/gpt2"
IGNORED = -100

CHATS = [
    [("user", "Hi!"), ("assistant", "Hello."), ("user", "2+2?"), ("assistant", "4")],
    [("system", "Be brief."), ("user", "猫?"), ("assistant", "A cat, naïvely 🐈")],
    [("system", "Echo."), ("user", "Say\n  this"), ("assistant", "Say\n  this")],
]
TEXTS = [
    "The pipeline has four stages, and each is an actor.",
    "  Naïve café, 日本語。\n\nIt's 12345.",
    "Short.",
]
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


def messages(chat):
    return [{"role": role, "content": content} for role, content in chat]


def chat_document(tokenizer, chat):
    """The ids, and as labels each answer with the token that ends its turn."""

    def ids(turns, **options):
        encoded = tokenizer.apply_chat_template(messages(turns), **options)
        return encoded["input_ids"]

    whole = ids(chat)
    labels = [IGNORED] * len(whole)
    for turn, (role, _) in enumerate(chat):
        if role == "assistant":
            start = len(ids(chat[:turn], add_generation_prompt=True))
            end = whole.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = whole[start:end]
    return whole, labels


def text_document(tokenizer, text):
    ids = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    return ids, [IGNORED, *ids[1:]]


@torch.no_grad()
def loss_of(model, documents):
    """The mean over all targets, with each document in a row of its own."""
    total, count = 0.0, 0
    for ids, labels in documents:
        output = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels]))
        targets = sum(label != IGNORED for label in labels)
        total, count = total + output.loss.item() * targets, count + targets
    return total / count


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@dataclass
class Project:
    name: str
    folder: Path
    documents: list

    def troupe(self, line, *settings):
        command = [Path(os.environ["TROUPE_BINARY"]).absolute(), *line.split()]
        command += [word for setting in settings for word in ("--set", setting)]
        done = subprocess.run(
            command, check=False, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def rows(self):
        return json.loads(self.troupe("plan job.toml --show-rows 9 --json"))["rows"]

    def train(self, *settings):
        """Takes one step on all the documents. Gives the loss before it."""
        batch = f"train.batch_size={len(self.rows())}"
        self.troupe("train job.toml --out run", batch, *settings)
        return json.loads((self.folder / "run/metrics.jsonl").read_text())["loss"]

    def evaluate(self):
        return json.loads(self.troupe("eval run --data rows.jsonl"))["loss"]

    def source(self):
        """The folder that troupe fetched, as Python's client finds it in the cache."""
        patterns = ["config.json", "model.safetensors"]
        return Path(
            snapshot_download(self.name, allow_patterns=patterns, local_files_only=True)
        )

    def assert_output_is(self, model, loss):
        """The output loads, and is this float32 model."""
        source, output = self.source(), self.folder / "run/model"
        for file in output.glob("token*.json"):
            assert file.read_bytes() == (source / file.name).read_bytes()
        ours, theirs = (AutoTokenizer.from_pretrained(x) for x in (output, self.name))
        assert ours.chat_template == theirs.chat_template
        assert ours(TEXTS) == theirs(TEXTS)

        stored = load_file(output / "model.safetensors")
        for name, weight in model.named_parameters():
            assert stored[name].allclose(weight, atol=1e-6), name
        assert loss_of(load(output), self.documents) == pytest.approx(loss, abs=1e-3)


@pytest.fixture(params=[CHAT_MODEL, TEXT_MODEL])
def project(request, tmp_path):
    name = request.param
    tokenizer = AutoTokenizer.from_pretrained(name)
    if name == CHAT_MODEL:
        rows = [{"messages": messages(chat)} for chat in CHATS]
        documents = [chat_document(tokenizer, chat) for chat in CHATS]
    else:
        rows = [{"text": text} for text in TEXTS]
        documents = [text_document(tokenizer, text) for text in TEXTS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "job.toml").write_text(f"""
        model.hub = "{name}"
        data = {{ train = "rows.jsonl", sequence_length = 64, cache = "tokens" }}
        train = {{ steps = 1, batch_size = 1, precision = "f32" }}
        optimizer = {{ kind = "sgd", lr = 0.05 }}
        pipeline.stages = 2
        metrics.listen = "off"
    """)
    yield Project(name, tmp_path, documents)
    shutil.rmtree(tmp_path)


def test_tokens_and_targets_are_those_of_transformers(project):
    documents = []
    for row in project.rows():
        length = len(row["input_ids"]) - row["padding"]
        starts = [at for at in range(length) if row["position_ids"][at] == 0]
        for start, end in zip(starts, [*starts[1:], length], strict=True):
            documents.append((row["input_ids"][start:end], row["labels"][start:end]))
    assert sorted(documents) == sorted(project.documents)


def test_the_first_loss_is_that_of_transformers(project):
    # GPT-2 trains with dropout, whose masks cannot be PyTorch's.
    project.troupe("plan job.toml")
    folder = project.folder / "source"
    shutil.copytree(project.source(), folder, copy_function=link)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | NO_DROPOUT))
    job = project.folder / "job.toml"
    job.write_text(
        job.read_text().replace(f'hub = "{project.name}"', 'path = "source"')
    )

    first = project.train()
    model = AutoModelForCausalLM.from_pretrained(project.name, dtype=torch.float32)
    assert first == pytest.approx(loss_of(model, project.documents), abs=1e-4)


def test_transformers_loads_the_trained_model(project):
    first, last = project.train(), project.evaluate()
    assert last < 0.95 * first
    model = load(project.folder / "run/model")
    for file in project.folder.glob("run/checkpoints/*/*.safetensors"):
        for name, tensor in load_file(file).items():
            model.get_parameter(name.removeprefix("weights/")).data.copy_(tensor)
    assert loss_of(model, project.documents) == pytest.approx(last, abs=1e-4)
    project.assert_output_is(model, last)


def test_peft_loads_the_adapter_and_transformers_the_merged_model(project):
    project.train("lora.rank=4", "lora.alpha=12", "optimizer.lr=0.5")
    last = project.evaluate()
    base = AutoModelForCausalLM.from_pretrained(project.name, dtype=torch.float32)
    # Otherwise an adapter that did nothing would pass too.
    assert last < loss_of(base, project.documents) - 0.01

    adapter = project.folder / "run/adapter"
    model = PeftModel.from_pretrained(base, adapter)
    stored = load_file(adapter / "adapter_model.safetensors")
    assert set(stored) == set(get_peft_model_state_dict(model))
    assert loss_of(model, project.documents) == pytest.approx(last, abs=1e-4)
    project.assert_output_is(model.merge_and_unload(), last)


@pytest.mark.parametrize(
    "settings", [["optimizer.lr=2e-5"], ["optimizer.lr=2e-4", "lora.rank=16"]]
)
def test_the_saved_model_scores_what_the_run_reported(tmp_path, settings):
    """Small steps on a bf16 source, and `from_pretrained` with no arguments."""
    held_out = [("system", "Be brief."), ("user", "3+3?"), ("assistant", "6")]
    for name, chats in [("rows", CHATS), ("held", [held_out])]:
        rows = (json.dumps({"messages": messages(chat)}) for chat in chats)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    (tmp_path / "job.toml").write_text(f"""
        model.hub = "{CHAT_MODEL}"
        data = {{ train = "rows.jsonl", eval = "held.jsonl", cache = "tokens" }}
        train = {{ steps = 4, batch_size = 1 }}
        pipeline.devices = ["cpu"]
        metrics.listen = "off"
    """)
    documents = [chat_document(AutoTokenizer.from_pretrained(CHAT_MODEL), held_out)]
    project = Project(CHAT_MODEL, tmp_path, documents)
    project.troupe("train job.toml --out run", "data.sequence_length=64", *settings)
    reported = json.loads((tmp_path / "run/eval.jsonl").read_text())["loss"]

    before = loss_of(load(CHAT_MODEL), documents)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    after = loss_of(saved, documents)
    shutil.rmtree(tmp_path)
    print(f"before {before:.6f}, reported {reported:.6f}, saved {after:.6f}")
    assert abs(after - reported) < 0.02 * (before - reported)


def link(source, to):
    Path(to).symlink_to(Path(source).resolve())
