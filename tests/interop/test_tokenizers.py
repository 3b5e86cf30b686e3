"""A conversation's ids against transformers', where a tokenizer's files contradict each other."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

MODEL = Path(__file__).parent.parent / "fixtures/chat-model"
TEXT = "Hello World 12345, cafe\u0301 it's\n\n  fine <x> and<y> then <z>done"
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|padding|>", "<x>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ eos_token }}"
)
JOB = """
model.path = "."
data = { train = "chat.jsonl", pack = false, cache = "cache" }
train = { steps = 1, batch_size = 1 }
optimizer.lr = 0.1
"""


def listed(tokens, **options):
    flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    entries = {
        i: {"content": token, "special": True, **flags, **options}
        for i, token in enumerate(tokens)
    }
    return {"added_tokens_decoder": entries}


def unusual_tokenizer():
    """Its rules are those of no class."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator([TEXT] * 4, trainer)
    tokenizer.normalizer = normalizers.Lowercase()
    words = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"add_prefix_space": True},
        {"pad_token": "<z>", "extra_special_tokens": ["<y>"]},
        listed(SPECIAL, lstrip=True, rstrip=True),
        listed(SPECIAL[:-1]),
    ],
)
@pytest.mark.parametrize(
    "family, name",
    [
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "GPT2Tokenizer"),
        ("llama", "GPTNeoXTokenizer"),
        ("llama", "LlamaTokenizer"),
        ("mistral", "GPT2Tokenizer"),
        ("qwen2", "PreTrainedTokenizerFast"),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, family, name, keys):
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    unusual_tokenizer().save(str(tmp_path / "tokenizer.json"))
    config = json.loads((MODEL / "config.json").read_text())
    del config["architectures"]
    messages = [
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": " fine"},
    ]
    files = {
        "config.json": {**config, "model_type": family, "num_key_value_heads": 2},
        "tokenizer_config.json": {"tokenizer_class": name, "eos_token": "</s>", **keys},
        "special_tokens_map.json": {"eos_token": "<x>"},
        "chat.jsonl": {"messages": messages},
    }
    for file, content in files.items():
        (tmp_path / file).write_text(json.dumps(content))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "job.toml").write_text(JOB)

    binary = os.path.abspath(os.environ["TROUPE_BINARY"])
    command = [binary, "plan", "job.toml", "--show-rows", "1", "--json"]
    shown = subprocess.run(
        command, cwd=tmp_path, check=True, stdout=subprocess.PIPE
    ).stdout
    [row] = json.loads(shown)["rows"]
    ids = row["input_ids"][: len(row["input_ids"]) - row["padding"]]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
