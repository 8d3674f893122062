"""Writes the cases that compare.py times: four that are all scheduling, and six real-size models.

    python make_cases.py OUTDIR [name ...]

They take about 0.5 GB. Each has a SavedModel, inputs and TensorFlow's outputs. A real-size case
also gets a model.onnx if tf2onnx converts it and onnxruntime then matches TensorFlow.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

Tensors = dict[str, tf.Tensor]
Spec = tf.TensorSpec
K3, K2 = keras.layers, tf_keras.layers


class Case:
    """One case's folder, and random numbers that depend only on its name."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, str(folder / "model")
        self.rng = np.random.default_rng(zlib.crc32(folder.name.encode()))

    def normal(self, *shape: int, scale: Any = 1.0) -> np.ndarray:
        return np.asarray(self.rng.normal(size=shape) * scale, np.float32)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def ints(self, low: int, high: int, *shape: int) -> np.ndarray:
        return self.rng.integers(low, high, shape).astype(np.int32)

    def randomise(self, model: Any, gain: float = 1.0) -> Any:
        """Replace Keras's initial zeros and ones, which would hide a wrong kernel."""
        for w in model.weights:
            if not hasattr(w, "dtype") or not tf.as_dtype(w.dtype).is_floating:
                continue
            name, shape = getattr(w, "path", w.name), tuple(w.shape)
            leaf = name.split("/")[-1]
            if "variance" in leaf or "gamma" in leaf or "scale" in leaf:
                value = self.uniform(0.6, 1.4, *shape)
            elif "embeddings" in leaf:
                value = self.normal(*shape, scale=0.7)
            elif "depthwise" in name and len(shape) > 2 and "pointwise" not in leaf:
                value = self.normal(*shape, scale=gain * np.prod(shape[:-2]) ** -0.5)
            elif "kernel" in leaf:
                value = self.normal(*shape, scale=(np.prod(shape[:-1]) if len(shape) > 1 else 10) ** -0.5) * gain
            else:
                value = self.normal(*shape, scale=0.2)
            w.assign(value)
        return model

    def finish(self, inputs: dict[str, Any], cpus: int = 1) -> None:
        """Loads the model from disk as a server would, and records one call."""
        model = tf.saved_model.load(self.model)
        outputs = model.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})
        np.savez(self.folder / "inputs.npz", **inputs)
        np.savez(self.folder / "expected.npz", **outputs)
        (self.folder / "case.json").write_text(json.dumps({"signature": "serving_default", "cpus": cpus}))


def one_call(x: tf.Tensor) -> Tensors:
    return {"y": x * 2.0 + 1.0}


def chain(x: tf.Tensor) -> Tensors:
    # Each step needs the last and moves elements, so nothing folds or fuses away.
    y = x
    for _ in range(250):
        y = tf.maximum(tf.reverse(y, [0]) * 0.5 + x, x)
    return {"y": y}


def loop(x: tf.Tensor) -> Tensors:
    y = x
    for _ in tf.range(1000):
        y = y * 0.5 + x
    return {"y": y}


def ping_pong(x: tf.Tensor) -> Tensors:
    y = x
    for hop in range(20):
        with tf.device(f"/device:CPU:{hop % 2}"):
            y = tf.abs(y) * 0.5 + x
    return {"y": y}


def scheduling(c: Case, body: Callable[[tf.Tensor], Tensors]) -> None:
    module = tf.Module()
    module.call = tf.function(body, input_signature=[Spec([4], name="x")])
    tf.saved_model.save(module, c.model, module.call)
    c.finish({"x": np.array([0.25, -1.5, 3.0, -0.125], np.float32)}, cpus=2 if body is ping_pong else 1)


def calibrate(c: Case, model: Any, batch: np.ndarray) -> Any:
    """Give a deep random network the batch-norm statistics of its own activations, as training would.

    Small scales at the end of each residual branch keep rounding errors from growing with depth.
    """
    c.randomise(model)
    norms = [layer for layer in model.layers if type(layer).__name__ == "BatchNormalization"]
    for layer in norms:
        layer.momentum = 0.0
        layer.beta.assign(layer.beta + 0.3)
        if layer.name.endswith(("_3_bn", "project_BN")):
            layer.gamma.assign(layer.gamma * 0.3)
    model(batch, training=True)
    for layer in norms:
        layer.moving_variance.assign(layer.moving_variance * c.uniform(0.9, 1.3, *layer.gamma.shape))
    return model


def pictures(c: Case, n: int) -> np.ndarray:
    """Smooth random images that differ from each other, in about [-1, 1]."""
    coarse = tf.image.resize(c.normal(n, 6, 6, 3, scale=0.5), [224, 224], "bicubic").numpy()
    return coarse + c.normal(n, 224, 224, 3, scale=0.1)


class SentenceEncoder(tf_keras.Model):
    """BERT with mean pooling, filled from a state dict in PyTorch's naming."""

    def __init__(self, config: dict[str, Any], state: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.heads, self.width = config["num_attention_heads"], config["hidden_size"]

        def filled(layer: Any, size: int, *values: np.ndarray) -> Any:
            layer.build([None, None, size])
            layer.set_weights(values)
            return layer

        def dense(name: str) -> Any:
            w = state[f"{name}.weight"].T
            return filled(K2.Dense(w.shape[1]), w.shape[0], w, state[f"{name}.bias"])

        def norm(name: str) -> Any:
            layer = K2.LayerNormalization(epsilon=config["layer_norm_eps"])
            return filled(layer, self.width, state[f"{name}.weight"], state[f"{name}.bias"])

        self.words, self.positions, self.types = (
            tf.Variable(state[f"embeddings.{kind}_embeddings.weight"]) for kind in ("word", "position", "token_type")
        )
        self.norm = norm("embeddings.LayerNorm")
        self.blocks = [
            [
                dense(f"{p}.attention.self.query"),
                dense(f"{p}.attention.self.key"),
                dense(f"{p}.attention.self.value"),
                dense(f"{p}.attention.output.dense"),
                norm(f"{p}.attention.output.LayerNorm"),
                dense(f"{p}.intermediate.dense"),
                dense(f"{p}.output.dense"),
                norm(f"{p}.output.LayerNorm"),
            ]
            for p in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"]))
        ]

    def encode(self, input_ids: tf.Tensor, attention_mask: tf.Tensor, token_type_ids: tf.Tensor) -> Tensors:
        batch, length, size = tf.shape(input_ids)[0], tf.shape(input_ids)[1], self.width // self.heads
        mask = tf.cast(attention_mask, tf.float32)
        penalty = (1 - mask[:, None, None]) * -10000.0
        x = tf.gather(self.words, input_ids) + tf.gather(self.positions, tf.range(length)[None])
        x = self.norm(x + tf.gather(self.types, token_type_ids))
        for query, key, value, merge, norm1, expand, shrink, norm2 in self.blocks:
            q, k, v = (
                tf.transpose(tf.reshape(f(x), [batch, -1, self.heads, size]), [0, 2, 1, 3]) for f in (query, key, value)
            )
            mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / size**0.5 + penalty) @ v
            x = norm1(x + merge(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [batch, -1, self.width])))
            h = expand(x)
            # GELU is spelled out because tf.nn.gelu emits Erfc, which tf2onnx cannot convert.
            x = norm2(x + shrink(0.5 * h * (1 + tf.math.erf(h / 2**0.5))))
        pooled = tf.reduce_sum(x * mask[..., None], 1) / tf.reduce_sum(mask, 1, keepdims=True)
        return {"last_hidden_state": x, "sentence_embedding": tf.math.l2_normalize(pooled, 1)}


def minilm(c: Case) -> None:
    """sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0) with its trained weights, written with tf-keras
    layers: one passage of 128 tokens. Batch size and length are dynamic."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config, weights, vocabulary = (
        Path(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name))
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    encoder = SentenceEncoder(json.loads(config.read_text()), load_file(weights))
    m = tf.Module()
    m.weights = list(encoder.weights)
    names = ("input_ids", "attention_mask", "token_type_ids")
    tf.saved_model.save(
        m, c.model, tf.function(encoder.encode, input_signature=[Spec([None, None], tf.int32, n) for n in names])
    )
    index = json.loads(vocabulary.read_text(encoding="utf-8"))["model"]["vocab"]
    passage = """[CLS] the ferry left the harbor an hour late because fog had settled over the bay . most passengers
        stayed inside , drinking coffee and reading , while a few stood at the rail and watched the lights of the
        town fade . the captain said that the crossing would take three hours , and that the kitchen would stay
        open until they reached the island . near noon the wind rose , the sky cleared and a line of white cliffs
        appeared to the north . children ran to the windows to look for whales . by the time the ship reached
        the dock , the sun was warm and nobody remembered the delay . [SEP]""".split()
    ids = np.zeros((1, 128), np.int32)
    ids[0, : len(passage)] = [index[word] for word in passage]
    c.finish(dict(zip(names, (ids, (ids > 0).astype(np.int32), np.zeros_like(ids)))))


def resnet50(c: Case) -> None:
    """Keras 3 export of ResNet-50 with random weights: one 224x224 image. Keras 3 writes batch norm as
    separate arithmetic on variables."""
    net = calibrate(c, keras.applications.ResNet50(weights=None, classifier_activation=None), pictures(c, 4))
    m = keras.export.ExportArchive()
    m.track(net)
    m.add_endpoint("serving_default", lambda image: {"logits": net(image)}, [Spec([None, 224, 224, 3], name="image")])
    m.write_out(c.model, verbose=False)
    c.finish({"image": pictures(c, 1)})


def mobilenet_v2(c: Case) -> None:
    """tf-keras MobileNetV2 with random weights and FusedBatchNormV3: one 224x224 image."""
    net = calibrate(c, tf_keras.applications.MobileNetV2(weights=None, classifier_activation=None), pictures(c, 4))
    m = tf.Module()
    m.weights = list(net.weights)
    tf.saved_model.save(
        m,
        c.model,
        tf.function(lambda image: {"logits": net(image)}, input_signature=[Spec([None, 224, 224, 3], name="image")]),
    )
    c.finish({"image": pictures(c, 1)})


def lstm2(c: Case) -> None:
    """tf-keras save of two stacked LSTMs of 256 units with random weights: one sequence of 100 steps."""
    inp = tf_keras.Input((None, 128), name="series")
    x = K2.LSTM(256, return_sequences=True)(K2.LSTM(256, return_sequences=True)(inp))
    c.randomise(tf_keras.Model(inp, K2.Dense(32, name="logits")(x)), 1.5).save(c.model)
    c.finish({"series": c.normal(1, 100, 128)})


def dlrm(c: Case) -> None:
    """Keras 3 export of a DLRM-style ranker with random weights: 13 dense features, 26 embedding tables
    and pairwise dot products, on a batch of 128."""
    sizes = [100_000] * 2 + [10_000] * 8 + [1_000] * 8 + [50] * 8
    dense, sparse = keras.Input((13,), name="numbers"), keras.Input((26,), dtype="int32", name="ids")
    x = dense
    for units in (512, 256, 32):
        x = K3.Dense(units, "relu")(x)
    vectors = keras.ops.stack([x] + [K3.Embedding(size, 32)(sparse[:, n]) for n, size in enumerate(sizes)], 1)
    products = K3.Flatten()(keras.ops.matmul(vectors, keras.ops.transpose(vectors, [0, 2, 1])))
    above_diagonal = np.flatnonzero(np.triu(np.ones((27, 27)), 1)).astype(np.int32)
    x = K3.Concatenate()([x, keras.ops.take(products, above_diagonal, axis=1)])
    for units in (512, 256):
        x = K3.Dense(units, "relu")(x)
    model = keras.Model({"numbers": dense, "ids": sparse}, {"click": K3.Dense(1, "sigmoid")(x)})
    c.randomise(model).export(c.model, verbose=False)
    c.finish({"numbers": c.normal(128, 13), "ids": np.stack([c.ints(0, size, 128) for size in sizes], 1)})


def basic_pitch(c: Case) -> None:
    """Spotify's Basic Pitch note transcriber (Apache-2.0), exactly as the PyPI package basic-pitch 0.4.0
    ships it: two seconds of a synthetic chord."""
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:", "basic-pitch==0.4.0"],
        check=True,
    )
    prefix = "basic_pitch/saved_models/icassp_2022/nmp/"
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        for name in ("saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"):
            target = Path(c.model, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(wheel.read(prefix + name))
    t = np.arange(43844) / 22050
    chord = sum(
        (t > start) * np.exp(start - t) * np.sin(2 * np.pi * pitch * k * t) / k
        for start, pitch in ((0.0, 220.0), (0.4, 277.2), (0.9, 329.6))
        for k in (1, 2, 3)
    )
    audio = np.asarray(0.2 * chord, np.float32) + c.normal(43844, scale=0.02)
    c.finish({"input_2": audio[None, :, None]})


def add_onnx(folder: Path) -> str:
    """Convert one case, keep the result only if it matches TensorFlow, and say what happened."""
    import onnxruntime

    target, spec = folder / "model.onnx", json.loads((folder / "case.json").read_text())
    command = [
        sys.executable,
        "-m",
        "tf2onnx.convert",
        "--saved-model",
        str(folder / "model"),
        "--signature_def",
        spec["signature"],
        "--opset",
        "18",
        "--output",
        str(target),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True)
        expected = dict(np.load(folder / "expected.npz"))
        got = onnxruntime.InferenceSession(target).run(list(expected), dict(np.load(folder / "inputs.npz")))
        for a, b in zip(got, expected.values()):
            np.testing.assert_allclose(a, b, 1e-4, 2e-4)
        return "model.onnx matches TensorFlow"
    except Exception as error:  # the converter and the runtime each raise their own types
        target.unlink(missing_ok=True)
        detail = (getattr(error, "stderr", None) or b"").decode(errors="replace") or str(error)
        return "no model.onnx: " + " ".join(detail.split())[-400:]


def main() -> None:
    small = {body.__name__: body for body in (one_call, chain, loop, ping_pong)}
    large = {make.__name__: make for make in (minilm, resnet50, mobilenet_v2, lstm2, dlrm, basic_pitch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUTDIR")
    parser.add_argument("names", nargs="*", help=" ".join([*small, *large]))
    args = parser.parse_args()
    if unknown := set(args.names) - {*small, *large}:
        parser.error(f"unknown cases: {sorted(unknown)}")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    for name in args.names or [*small, *large]:
        folder = args.out.resolve() / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if name in small:
            scheduling(Case(folder), small[name])
            continue
        keras.utils.set_random_seed(zlib.crc32(name.encode()))
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            large[name](Case(folder))
        print(f"{name}: {add_onnx(folder)}", flush=True)


if __name__ == "__main__":
    main()
