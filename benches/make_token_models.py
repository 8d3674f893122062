"""Writes three text classifiers that ignore the token 0, for `cargo bench --bench server -- padding`.

Usage: make_token_models.py FOLDER
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")

import keras  # noqa: E402

L = keras.layers


def lstm256(ids: keras.KerasTensor) -> keras.KerasTensor:
    return L.LSTM(256)(L.Embedding(1000, 128, mask_zero=True)(ids))


def lstm512(ids: keras.KerasTensor) -> keras.KerasTensor:
    return L.LSTM(512)(L.Embedding(1000, 256, mask_zero=True)(ids))


def encoder(ids: keras.KerasTensor) -> keras.KerasTensor:
    """The size of the smallest BERT: two layers of width 128."""
    x, is_token = L.Embedding(1000, 128)(ids), keras.ops.not_equal(ids, 0)
    for _ in range(2):
        x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 64)(x, x, attention_mask=is_token[:, None, :]))
        x = L.LayerNormalization()(x + L.Dense(128)(L.Dense(512, "gelu")(x)))
    return x[:, 0]


def export(features: Callable[[keras.KerasTensor], keras.KerasTensor], folder: Path) -> None:
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32", name="ids")
    keras.Model(ids, {"scores": L.Dense(4, "softmax")(features(ids))}).export(folder, verbose=False)


if __name__ == "__main__":
    for model in lstm256, lstm512, encoder:
        export(model, Path(sys.argv[1], model.__name__))
