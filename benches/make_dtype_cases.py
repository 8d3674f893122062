"""Writes cases for compare.py that are not plain float32 networks: reduced models beside their float32 twins,
float64, decompositions and sets.

    python make_dtype_cases.py OUTDIR
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)


def finish(folder: Path, inputs: dict[str, np.ndarray], tolerance: float) -> None:
    model = tf.saved_model.load(str(folder / "model"))
    outputs = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in inputs.items()})
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    np.savez(folder / "expected.npz", allow_pickle=False, **{name: value.numpy() for name, value in outputs.items()})
    case = {"model": "model", "signature": "serving_default", "fetch": None, "rtol": tolerance, "atol": tolerance}
    (folder / "case.json").write_text(json.dumps(case))


def export_function(folder: Path, function: Callable[..., tf.Tensor], **inputs: np.ndarray) -> None:
    specs = {name: tf.TensorSpec(array.shape, array.dtype, name) for name, array in inputs.items()}
    traced = tf.function(lambda **tensors: {"y": function(**tensors)}).get_concrete_function(**specs)
    tf.saved_model.save(tf.Module(), str(folder / "model"), traced)
    finish(folder, inputs, 1e-2)


def eigh(a: tf.Tensor) -> tf.Tensor:
    """The factors are multiplied out again, since their signs are arbitrary."""
    values, vectors = tf.linalg.eigh(a)
    return tf.matmul(vectors * values[..., None, :], vectors, transpose_b=True)


def svd(a: tf.Tensor) -> tf.Tensor:
    values, left, right = tf.linalg.svd(a)
    return tf.matmul(left * values[..., None, :], right, transpose_b=True)


def perceptron(x: keras.KerasTensor) -> keras.KerasTensor:
    for _ in range(4):
        x = layers.Dense(1024, "relu")(x)
    return x


def encoder(x: keras.KerasTensor) -> keras.KerasTensor:
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(6, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(384)(layers.Dense(1536, "gelu")(x)))
    return x


def convnet(x: keras.KerasTensor) -> keras.KerasTensor:
    for channels, stride in [(32, 2), (64, 1), (128, 2), (128, 1), (256, 2)]:
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(channels, 3, stride, "same")(x)))
    return layers.GlobalAveragePooling2D()(x)


def export_network(folder: Path, body: Callable[..., keras.KerasTensor], shape: tuple[int, ...], kind: str) -> None:
    keras.config.set_dtype_policy("float32" if kind.startswith("int") else kind)
    keras.utils.set_random_seed(0)
    x = keras.Input(shape[1:], shape[0], "float32", name="x")
    model = keras.Model({"x": x}, {"y": layers.Dense(16, dtype="float32")(body(x))})
    if kind.startswith("int"):
        model.quantize(kind)
    model.export(str(folder / "model"), verbose=False)
    finish(folder, {"x": rng.normal(size=shape).astype(np.float32)}, 0.1)


def main() -> None:
    out = Path(sys.argv[1])
    export_function(out / "f64_matmul", tf.matmul, a=rng.normal(size=(512, 512)), b=rng.normal(size=(512, 512)))
    for name, shape in {"256": (256, 256), "768": (768, 768), "batch": (2000, 6, 6)}.items():
        a = rng.normal(size=shape).astype(np.float32)
        export_function(out / f"eigh_{name}", eigh, a=a + np.swapaxes(a, -1, -2))
        export_function(out / f"svd_{name}", svd, a=a)
    export_function(out / "svd_tall", svd, a=rng.normal(size=(4000, 128)).astype(np.float32))
    for name, size, values in [("rows", (1000, 100), 300), ("long", (2, 200_000), 10**6), ("few", (100, 2000), 50)]:
        sets = {side: rng.integers(0, values, size) for side in "ab"}
        export_function(out / f"sets_{name}", lambda a, b: tf.sets.intersection(a, b).values, **sets)
    floats = ["float32", "mixed_float16", "mixed_bfloat16"]
    for name, body, shape, kinds in [
        ("mlp1", perceptron, (1, 1024), [*floats, "int8", "int4"]),
        ("mlp64", perceptron, (64, 1024), [*floats, "int8", "int4", "float64"]),
        ("enc", encoder, (1, 128, 384), [*floats, "int8", "int4"]),
        ("cnn", convnet, (1, 96, 96, 3), floats),
    ]:
        for kind in kinds:
            export_network(out / f"{name}_{kind}", body, shape, kind)


if __name__ == "__main__":
    main()
