"""Writes three Keras models for compare.py, each exported from the JAX backend and from TensorFlow's.

    python make_jax_cases.py OUTDIR [name ...]

The two exports of a model, such as bert_jax and bert_tensorflow, have the same random weights and
inputs. They take about 1.2 GB, and need the packages in requirements-jax.txt.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

Case = tuple[Any, np.ndarray]


def resnet50(keras: Any, random: np.random.Generator) -> Case:
    """One image of 224 x 224 pixels."""
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    # Small scales at the end of each residual branch keep the activations from growing with depth.
    for layer in model.layers:
        if layer.name.endswith("_3_bn"):
            layer.gamma.assign(layer.gamma * 0.3)
    return model, random.normal(size=(1, 224, 224, 3)).astype(np.float32)


def lstm2(keras: Any, random: np.random.Generator) -> Case:
    """Two LSTMs of 256 units, over 100 steps."""
    layers = [keras.layers.LSTM(256, return_sequences=True), keras.layers.LSTM(256), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input([100, 128]), *layers]), random.normal(size=(1, 100, 128)).astype(np.float32)


def bert(keras: Any, random: np.random.Generator) -> Case:
    """An encoder of BERT-base's size, with a mask for padding, over 128 tokens."""
    layers, ids = keras.layers, keras.Input([128], dtype="int32")
    mask = keras.ops.not_equal(ids, 0)[:, None, :]
    x = layers.LayerNormalization()(layers.Embedding(30522, 768)(ids))
    for _ in range(12):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(12, 64)(x, x, attention_mask=mask))
        x = layers.LayerNormalization()(x + layers.Dense(768)(layers.Dense(3072, "gelu")(x)))
    tokens = random.integers(1, 30522, (1, 128), np.int32)
    tokens[:, 110:] = 0
    return keras.Model(ids, x), tokens


MODELS = {build.__name__: build for build in (resnet50, lstm2, bert)}


def export(out: Path, names: list[str]) -> None:
    import keras
    import tensorflow as tf

    for name in names:
        folder, random = out / f"{name}_{keras.backend.backend()}", np.random.default_rng(0)
        model, x = MODELS[name](keras, random)
        # The backends draw different numbers from one seed.
        for weight in model.weights:
            if weight.name.endswith("kernel") or weight.name == "embeddings":
                inputs = np.prod(weight.shape[:-1]) if weight.ndim == 4 else max(weight.shape[0], 128)
                weight.assign(random.standard_normal(weight.shape, np.float32) / np.float32(inputs**0.5))
        model(x)
        spec = tf.TensorSpec([None, *x.shape[1:]], x.dtype, "x")
        model.export(folder / "model", input_signature=[spec], verbose=False)
        loaded = tf.saved_model.load(folder / "model")
        np.savez(folder / "inputs.npz", x=x)
        np.savez(folder / "expected.npz", **loaded.signatures["serving_default"](x=tf.constant(x)))
        (folder / "case.json").write_text(json.dumps({"signature": "serving_default", "cpus": 1}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return export(args.out, args.names)
    # Keras chooses its backend once in a process.
    for backend in ("jax", "tensorflow"):
        environment = os.environ | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}
        subprocess.run([sys.executable, *sys.argv, "--child"], env=environment, check=True)


if __name__ == "__main__":
    main()
