"""Pretrained models as ONNX files, against PyTorch. `./run` runs these."""

import json
import shutil

import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from twins import Twins

REVIEWS = [
    ("A warm, funny film.", "good"),
    ("Dull.", "bad"),
    ("I left before the end, naïvely hoping for a refund.", "bad"),
    ("Worth seeing twice!", "good"),
]
TEXTS = [text for text, _ in REVIEWS]
TEXT_AXES = ("batch", "sequence")


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    yield tmp_path
    shutil.rmtree(tmp_path)


def without_dropout(kind, name, **settings):
    config = transformers.AutoConfig.from_pretrained(name, **settings)
    for key in config.to_dict():
        if "dropout" in key or key == "layerdrop":
            setattr(config, key, 0.0)
    return kind.from_pretrained(name, config=config, ignore_mismatched_sizes=True)


def tokens(name, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def test_resnet18_from_an_image_folder(folder):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3)
    mean, std = (list(module.pretrained_cfg[key]) for key in ("mean", "std"))
    labels, images = [0, 0, 1, 1, 2, 2], []
    for index, label in enumerate(labels):
        blotches = torch.randint(256, (6, 6, 3), dtype=torch.uint8).numpy()
        image = Image.fromarray(blotches).resize((96, 96))
        path = folder / "photos" / ["ant", "bee", "cat"][label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        images.append(normalize(to_tensor(image), mean, std))

    twins = Twins(
        folder, module, {"x": torch.stack(images)}, torch.tensor(labels), 3e-5
    )
    # BatchNorm takes its statistics from a micro-batch.
    twins.micro_batch_size = len(labels)
    # A ReLU that rounding tips over moves this model's third loss by up to 1e-2.
    twins.pytorch_dtype = torch.float64
    twins.export().assert_agree(f"""
        train = "photos"
        image = {{ size = 96, mean = {mean}, std = {std}, crop = false, flip = false }}
    """)


def test_bert_on_labelled_text(folder):
    name = "google-bert/bert-base-uncased"
    module = without_dropout(transformers.AutoModelForSequenceClassification, name)
    rows = (json.dumps({"text": text, "label": label}) for text, label in REVIEWS)
    (folder / "reviews.jsonl").write_text("\n".join(rows))
    labels = torch.tensor([["bad", "good"].index(label) for _, label in REVIEWS])
    twins = Twins(folder, module, tokens(name, TEXTS), labels, 2e-3, micro_batch_size=2)
    twins.export(TEXT_AXES).assert_agree(f"""
        train = "reviews.jsonl"
        tokenizer = "{name}"
    """)


def test_vit(folder):
    kind = transformers.AutoModelForImageClassification
    module = without_dropout(kind, "google/vit-base-patch16-224")
    inputs = {"pixel_values": torch.rand(2, 3, 224, 224) * 2 - 1}
    Twins(folder, module, inputs, torch.tensor([3, 700]), 3e-4).export().assert_agree()


def test_t5(folder):
    name = "google-t5/t5-small"
    # Without dropout, PyTorch fails to export this model's default attention.
    settings = {"use_cache": False, "attn_implementation": "eager"}
    module = without_dropout(transformers.AutoModelForSeq2SeqLM, name, **settings)
    inputs = tokens(name, [f"translate English to German: {x}" for x in TEXTS[:2]])
    answers = tokens(name, ["Ein herzlicher, lustiger Film.", "Langweilig."])
    labels = answers["input_ids"].where(answers["attention_mask"] == 1, -100)
    inputs["decoder_input_ids"] = module.prepare_decoder_input_ids_from_labels(labels)
    Twins(folder, module, inputs, labels, 1e-3).export().assert_agree()


def test_wav2vec2_with_a_classification_head(folder):
    module = without_dropout(
        transformers.AutoModelForAudioClassification,
        "facebook/wav2vec2-base-960h",
        num_labels=4,
        apply_spec_augment=False,
    )
    seconds = torch.arange(8000) / 16000
    tones = torch.sin(torch.tensor([[900.0], [1200.0], [2800.0]]) * seconds)
    inputs = {"input_values": tones + 0.3 * torch.randn_like(tones)}
    Twins(folder, module, inputs, torch.tensor([0, 0, 3]), 5e-4).export().assert_agree()


def test_minilm_as_downloaded(folder):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (folder / "model.onnx").symlink_to(file)
    module, inputs = without_dropout(transformers.AutoModel, name), tokens(name, TEXTS)
    # This file is from the legacy exporter, which does not record `padding_idx`.
    module.embeddings.word_embeddings.padding_idx = None
    labels = torch.randn(4, 1, 384).expand(-1, inputs["input_ids"].shape[1], -1)
    Twins(folder, module, inputs, labels, 0.1, "mse", 2).assert_agree()
