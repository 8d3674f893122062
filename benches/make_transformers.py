"""Writes cases for compare.py from Hugging Face transformers, with trained weights (1.7 GB).

pip install -r requirements-transformers.txt
python make_transformers.py OUTDIR [name ...]
"""

import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(NO_GCE_CHECK="true", TF_USE_LEGACY_KERAS="1", TF_ENABLE_ONEDNN_OPTS="0")

import numpy as np
import tensorflow as tf
import transformers as hf
from safetensors.numpy import load_file

Arrays = dict[str, np.ndarray]
PASSAGE = (
    "The ferry left the harbor an hour late because fog had settled over the bay. Most passengers stayed "
    "inside, drinking coffee and reading, while a few stood at the rail and watched the lights of the town fade."
)


class Weights(dict[str, np.ndarray]):
    """A safetensors file, with the methods of `safe_open` that transformers calls."""

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    def get_tensor(self, key: str) -> tf.Tensor:
        return tf.constant(self[key])


def pretrained(cls: Any, name: str) -> Any:
    """transformers 4.57 iterates over the open weights file, which is not iterable."""
    with mock.patch(
        "transformers.modeling_tf_utils.safe_open", lambda path, **_: contextlib.nullcontext(Weights(load_file(path)))
    ):
        return cls.from_pretrained(name)


def tokens(name: str, text: str, **options: Any) -> Arrays:
    encoded = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="np", **options)
    return {key: value.astype(np.int32) for key, value in encoded.items()}


def export(model: Any, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch, saved_model=True)
        shutil.move(f"{scratch}/saved_model/1", path)


def distilbert(path: Path) -> Arrays:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    export(pretrained(hf.TFAutoModelForSequenceClassification, name), path)
    return tokens(name, PASSAGE * 3, padding="max_length", max_length=128, truncation=True)


def vit(path: Path) -> Arrays:
    export(pretrained(hf.TFViTForImageClassification, "google/vit-base-patch16-224"), path)
    coarse = np.random.default_rng(0).normal(size=(1, 6, 6, 3)) / 2
    return {"pixel_values": tf.image.resize(coarse, [224, 224], "bicubic").numpy().transpose(0, 3, 1, 2).copy()}


def generator(cls: Any, name: str, prompt: str, jit: bool, path: Path) -> Arrays:
    """Greedy generate() of 32 tokens, with its key-value cache, inside the signature."""
    model, inputs = pretrained(cls, name), tokens(name, prompt)
    padding = model.config.eos_token_id if model.config.pad_token_id is None else model.config.pad_token_id

    def generate(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"sequences": model.generate(**dict(zip(inputs, tensors)), max_new_tokens=32, pad_token_id=padding)}

    specs = [tf.TensorSpec([None, array.shape[1]], array.dtype, key) for key, array in inputs.items()]
    module = tf.Module()
    module.weights = list(model.weights)
    tf.saved_model.save(module, str(path), tf.function(generate, specs, jit_compile=jit or None))
    return inputs


GENERATORS = {
    "distilgpt2_generate": (
        hf.TFGPT2LMHeadModel,
        "distilbert/distilgpt2",
        "Near noon the wind rose and the sky cleared, so the captain told the passengers",
    ),
    "t5_small_generate": (
        hf.TFT5ForConditionalGeneration,
        "google-t5/t5-small",
        f"translate English to German: {PASSAGE}",
    ),
}
CASES: dict[str, Callable[[Path], Arrays]] = {"distilbert_sst2": distilbert, "vit_base": vit} | {
    name + "_jit" * jit: functools.partial(generator, *how, jit)
    for name, how in GENERATORS.items()
    for jit in (False, True)
}


def main() -> None:
    for name in sys.argv[2:] or CASES:
        folder = Path(sys.argv[1], name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        inputs = CASES[name](folder / "model")
        model = tf.saved_model.load(str(folder / "model"))
        outputs = model.signatures["serving_default"](**{key: tf.constant(array) for key, array in inputs.items()})
        np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
        np.savez(folder / "expected.npz", **{key: value.numpy() for key, value in outputs.items()})
        spec = dict(model="model", signature="serving_default", fetch=None, rtol=1e-4, atol=1e-4, about=name)
        (folder / "case.json").write_text(json.dumps(spec, indent=2) + "\n")
        print("built", name, flush=True)


if __name__ == "__main__":
    main()
