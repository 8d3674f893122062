"""Trains the digit classifier in this folder, and writes it with some images that it never saw.

    pip install tensorflow-cpu scikit-learn
    python examples/digits/train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, 1998; CC BY 4.0): 1,797 images of 8x8 pixels, each
from 0 to 16.
"""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

HERE = Path(__file__).parent
SAMPLES = 5


def network() -> keras.Model:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((8, 8)),
            layers.Rescaling(1 / 16),
            layers.Reshape((8, 8, 1)),
            layers.Conv2D(16, 3, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2D(24, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, "softmax"),
        ]
    )


def export(model: keras.Model) -> None:
    def classify(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        probabilities = model(pixels)
        return {"digit": tf.argmax(probabilities, 1), "confidence": tf.reduce_max(probabilities, 1)}

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", classify, [tf.TensorSpec([None, 8, 8], name="pixels")])
    shutil.rmtree(HERE / "model", ignore_errors=True)
    archive.write_out(HERE / "model", verbose=False)


def main() -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = digits.images.astype(np.float32)
    train, held_out, train_labels, labels = train_test_split(
        images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    model = network()
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(train, train_labels, epochs=30, verbose=0)
    export(model)

    answers = tf.saved_model.load(HERE / "model").signatures["serving_default"](pixels=held_out)
    np.savez_compressed(HERE / "held_out.npz", pixels=held_out, label=labels, **answers)
    rows = [",\n   ".join(json.dumps(row) for row in image) for image in held_out[:SAMPLES].astype(int).tolist()]
    (HERE / "samples.json").write_text('{"pixels": [\n  [' + "],\n\n  [".join(rows) + "]\n]}\n")
    correct = int(np.sum(answers["digit"].numpy() == labels))
    print(f"{correct} of {len(labels)} held-out images are right; the samples are {labels[:SAMPLES]}")


if __name__ == "__main__":
    main()
