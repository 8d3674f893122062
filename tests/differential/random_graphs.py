"""Draws random graphs, and compares tensorcast's results with TensorFlow's under its default optimizer.

    python random_graphs.py --bin path/to/tensorcast [--from SEED] [--count 100]

Each element has its own tolerance. TensorFlow runs the graph several more times with noise in the place
of rounding, in proportion to the terms of each sum, and an element may differ by a multiple of how far
that moved it. So a sum of zeros or of counts must be exact, and an outlier excuses only its own windows.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import tensorflow as tf

NOISE, NOISY_RUNS, MARGIN = 1e-6, 8, 8
GRAPHS_PER_MODEL = 10
# Height and width, channels, and filters that are large enough for each method of convolution.
IMAGES = [
    ((44, 48), 32, [(3, 3, 64), (3, 3, 72)]),  # Winograd's tiles
    ((15, 14), 160, [(3, 3, 160)]),
    ((40, 40), 24, [(3, 7, 48), (2, 9, 56), (4, 5, 48)]),  # Winograd's bands
    ((72, 128), 8, [(3, 59, 8), (3, 3, 2)]),  # Pixels abreast, in bands or not
    ((9, 11), 5, [(1, 1, 40), (3, 3, 7), (5, 2, 16)]),
]


class Drawing:
    """One random graph. The same seed draws it again, with or without noise."""

    def __init__(self, seed, variables, is_noisy):
        self.rng, self.variables, self.is_noisy = np.random.default_rng(seed), variables, is_noisy
        self.weights_drawn, self.steps = 0, []
        if self.rng.random() < 0.6:
            size, channels, self.filters = self.pick(IMAGES)
            shape = (self.pick([1, 1, 2]), *size, channels)
        else:
            shape = (*self.pick([(1,), (7,), (70,), (2, 33)]), self.pick([3, 16, 50, 300]))
        self.kind = self.pick(["normal", "outlier", "zeros", "counts", "sparse", "scales", "nan", "tiny"])
        self.input = self.draw_input(shape).astype(np.float32)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def draw_input(self, shape):
        x = self.rng.normal(size=shape)
        spot = tuple(self.rng.integers(size) for size in shape[: self.pick([-1, None])])
        match self.kind:
            case "outlier":
                x[spot] = self.pick([-1e9, 1e3, 1e5, 1e15])
            case "nan":
                x[spot] = np.nan
            case "zeros":
                x[tuple(slice(at, at + 7) for at in spot[:3])] = 0
            case "counts":
                x = self.rng.poisson(self.pick([0.05, 3]), shape)
            case "sparse":
                x *= self.rng.random(shape) < self.pick([0.002, 0.05, 0.5])
            case "scales":
                x *= 10.0 ** self.rng.integers(-4, 5, [self.pick([1, size]) for size in shape])
            case "tiny":
                x *= 10.0 ** self.rng.integers(-12, 0, shape)
        return x

    def weights(self, values, may_be_constant=True):
        if may_be_constant and self.rng.random() < 0.3:
            return tf.constant(values, tf.float32)
        self.weights_drawn += 1
        with tf.init_scope():
            if self.weights_drawn > len(self.variables):
                self.variables.append(tf.Variable(values.astype(np.float32)))
        return self.variables[self.weights_drawn - 1]

    def rounded(self, y, terms=None):
        """`terms` gives the size of what was added up, if that is not the size of `y`."""
        if not self.is_noisy:
            return y
        sizes = tf.abs(y if terms is None else terms())
        return tf.where(tf.math.is_finite(y), y + NOISE * sizes * tf.random.normal(tf.shape(y)), y)

    def draw_product(self, x):
        """An op, the shape of its weights, and the terms in each of its sums."""
        channels = x.shape[-1]
        if x.shape.rank < 4:
            return tf.matmul, (channels, self.pick([1, 5, 64, 130])), channels
        padding = "SAME" if min(x.shape[1:3]) < 60 and self.rng.random() < 0.7 else self.pick(["SAME", "VALID"])
        if self.rng.random() < 0.15:
            return lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), (3, 3, channels, 1), 9
        rows, columns, outputs = self.pick(self.filters)
        padding = padding if x.shape[1] >= rows and x.shape[2] >= columns else "SAME"
        shape = (rows, columns, channels, outputs)
        return lambda x, w: tf.nn.conv2d(x, w, 1, padding), shape, rows * columns * channels

    def product(self, x):
        op, shape, depth = self.draw_product(x)
        values = self.rng.normal(size=shape) / depth**0.5
        match self.pick(["dense"] * 4 + ["pruned", "masked", "uneven"]):
            case "pruned":
                values *= self.rng.random(shape) < self.pick([0.01, 0.5])
            case "masked":
                values[1:] = 0
            case "uneven":
                values *= 10.0 ** self.rng.integers(-3, 2, (shape[-2], 1))
        w = self.weights(values)
        return self.rounded(op(x, w), lambda: op(tf.abs(x), tf.abs(w)))

    def tally(self, x):
        """Whole sums, and arithmetic on them that must round just as TensorFlow's does."""
        op, shape, _ = self.draw_product(x)
        y = op(x, self.weights(self.rng.integers(self.pick([-3, 0]), 4, shape), may_be_constant=False))
        divisor = self.pick([3.0, 7.0, 10.0, 41.0, 49.0, 255.0])
        stored = self.weights(np.full(y.shape[-1], divisor), may_be_constant=False)
        forms = [y / divisor, y / stored, y * (1 / divisor), (y + 1.0) / divisor, y * 0.7 - 7.0, y * 10.0 / divisor]
        return tf.floor(self.pick(forms))

    def affine(self, x):
        gain, shift = (self.weights(self.rng.normal(size=x.shape[-1])) for _ in range(2))
        forms = [x * gain + shift, tf.nn.bias_add(x, shift), shift - x * gain, (x + shift) / 3.0]
        return self.rounded(self.pick(forms), lambda: tf.abs(x) * (1 + tf.abs(gain)) + tf.abs(shift))

    def batch_norm(self, x):
        if x.shape.rank < 4:
            return self.affine(x)
        gain, shift, mean = (self.weights(self.rng.normal(size=x.shape[-1])) for _ in range(3))
        variance = self.weights(self.rng.uniform(0.5, 2, x.shape[-1]))
        y = tf.compat.v1.nn.fused_batch_norm(x, gain, shift, mean, variance, is_training=False)[0]
        return self.rounded(y, lambda: (tf.abs(x) + tf.abs(mean)) * tf.abs(gain) + tf.abs(shift))

    def layer_norm(self, x):
        mean = self.rounded(tf.reduce_mean(x, -1, keepdims=True), lambda: tf.reduce_mean(tf.abs(x), -1, keepdims=True))
        variance = tf.reduce_mean(tf.square(x - mean), -1, keepdims=True)
        return self.rounded((x - mean) * tf.math.rsqrt(variance + 1e-3))

    def activation(self, x):
        if self.rng.random() < 0.5:
            return self.pick([tf.nn.relu, tf.nn.relu6, tf.abs, tf.nn.leaky_relu])(x)
        y = self.pick([tf.tanh, tf.sigmoid, tf.nn.gelu, tf.nn.silu, tf.nn.softplus])(x)
        # TensorFlow's approximations are accurate in absolute terms alone.
        return self.rounded(y, lambda: tf.abs(y) + 0.1)

    def masked_softmax(self, x):
        mask = self.rng.random(x.shape[-1]) < 0.5
        mask[0] = False
        scores = self.rounded(x) + self.weights(-1e9 * mask)
        if self.rng.random() < 0.5:
            return self.rounded(tf.nn.softmax(scores), lambda: tf.nn.softmax(scores) * 4 + 1e-30)
        y = tf.math.log(tf.nn.softmax(scores))
        return self.rounded(y, lambda: tf.abs(y) + 1)

    def near_zero(self, x):
        forms = [tf.math.log(1.0 + tf.abs(x)), tf.exp(-tf.abs(x)) - 1.0, tf.math.log(tf.exp(-tf.abs(x)) + 1.0)]
        y = self.pick(forms)
        return self.rounded(y, lambda: tf.abs(y) + 1e-30)

    def build(self, x):
        layers = [self.product] * 3 + [self.affine, self.batch_norm, self.layer_norm]
        layers += [self.activation] * 2 + [self.masked_softmax, self.near_zero]
        earlier = [x]
        for depth in range(self.rng.integers(1, 6)):
            first = self.tally if self.kind == "counts" else self.product
            layer = first if depth == 0 and self.rng.random() < 0.85 else self.pick(layers)
            self.steps.append(layer.__name__)
            x = layer(x)
            other = self.pick(earlier)
            if other.shape == x.shape and self.rng.random() < 0.3:
                x = self.rounded(x + other, lambda: tf.abs(x) + tf.abs(other))
            earlier.append(x)
        return {"y": x}


def trace(seed, variables, is_noisy):
    drawings = [Drawing(seed, variables, is_noisy)]

    def build(x):
        # TensorFlow traces a function twice if it makes variables.
        drawings.append(Drawing(seed, variables, is_noisy))
        return drawings[-1].build(x)

    spec = tf.TensorSpec([None, *drawings[0].input.shape[1:]], name="x")
    function = tf.function(build, autograph=False).get_concrete_function(spec)
    return drawings[-1], function


def judge(got, want, noisy):
    """What is wrong, if anything, and how many elements had to be within a thousandth."""
    if got.shape != want.shape:
        return f"shape {got.shape}, not {want.shape}", 0
    with np.errstate(invalid="ignore", over="ignore"):
        distance = lambda y: np.where((y == want) | (np.isnan(y) & np.isnan(want)), 0, np.abs(y - want))
        tolerance = MARGIN * np.nan_to_num(np.max([distance(y) for y in noisy], 0), nan=np.inf, posinf=np.inf)
        wrong = np.argwhere(~(distance(got) <= tolerance) & np.isfinite(tolerance))
        strict = np.count_nonzero((tolerance <= 1e-3 * np.abs(want)) | (tolerance == 0))
    if not len(wrong):
        return None, strict
    at = tuple(wrong[0].tolist())
    return f"{len(wrong)} elements differ; at {at} {got[at]}, not {want[at]} ± {tolerance[at]}", strict


def compare(binary, seeds, folder):
    """Yields for each seed a failure or None, the elements compared strictly, and all its elements."""
    module = tf.Module()
    variables = {seed: [] for seed in seeds}
    traced = {seed: trace(seed, variables[seed], False) for seed in seeds}
    module.weights = [variable for seed in seeds for variable in variables[seed]]
    tf.saved_model.save(module, folder / "model", {str(seed): function for seed, (_, function) in traced.items()})
    for seed, (drawing, function) in traced.items():
        tf.random.set_seed(seed)
        x, noisy = tf.constant(drawing.input), trace(seed, variables[seed], True)[1]
        want = function(x)["y"].numpy()
        np.save(folder / "x.npy", drawing.input)
        files = ["--inputs", folder / "x.npy", "--outputs", folder / "y.npy"]
        command = [binary, "run", folder / "model", "--signature", str(seed), *files]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        problem, strict = done.stderr or f"exit status {done.returncode}", 0
        if done.returncode == 0:
            runs = [noisy(x)["y"].numpy() for _ in range(NOISY_RUNS)]
            problem, strict = judge(np.load(folder / "y.npy"), want, runs)
        story = f"seed {seed}, {drawing.kind} {drawing.input.shape} through {', '.join(drawing.steps)}"
        yield problem and f"{story}: {problem}", strict, want.size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bin", required=True, help="the tensorcast executable")
    parser.add_argument("--from", dest="first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    seeds, failures, strict, total = range(options.first, options.first + options.count), 0, 0, 0
    for start in range(0, len(seeds), GRAPHS_PER_MODEL):
        with tempfile.TemporaryDirectory() as folder:
            for problem, tight, size in compare(options.bin, seeds[start : start + GRAPHS_PER_MODEL], Path(folder)):
                failures, strict, total = failures + bool(problem), strict + tight, total + size
                if problem:
                    print(problem, flush=True)
    print(
        f"{len(seeds) - failures}/{len(seeds)} graphs agree; {strict / total:.0%} of elements were held to a thousandth"
    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
