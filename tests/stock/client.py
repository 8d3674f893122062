"""Stock Python drives two tensorcast workers. Each result is compared with TensorFlow's own.

Usage: python client.py TENSORCAST [unittest's arguments]
"""

import faulthandler
import os
import subprocess
import sys
import tempfile
import unittest

import keras
import numpy as np
import tensorflow as tf

CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"
WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
OTHER = "/job:worker/replica:0/task:1/device:CPU:0"
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def models():
    layers = keras.layers

    def dense():
        x = given = keras.Input([12])
        for activation in ["relu", "gelu", "tanh", "sigmoid", "elu", "leaky_relu", "swish", "relu6", "mish"]:
            x = layers.Dense(12, activation, bias_initializer="normal")(x)
        x = layers.Dense(12, lambda x: keras.activations.gelu(x, approximate=True))(x)
        return keras.Model(given, layers.Dense(3, "softmax")(x + layers.Dense(12)(x))), floats(5, 12)

    def convolutional():
        given = keras.Input([12, 12, 3])
        x = layers.Conv2D(8, 3, activation="relu", bias_initializer="normal")(layers.ZeroPadding2D()(given))
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", use_bias=False)(x)))
        x = layers.ReLU()(x + layers.Conv2D(8, 1, bias_initializer="normal")(x))
        x = layers.DepthwiseConv2D(3, activation="relu6", bias_initializer="normal")(layers.MaxPool2D()(x))
        x = layers.Conv2DTranspose(4, 3, 2, activation="hard_swish")(layers.AveragePooling2D(2)(x))
        return keras.Model(given, layers.Dense(3)(layers.GlobalAveragePooling2D()(x))), floats(2, 12, 12, 3)

    def attention():
        given = keras.Input([6], dtype="int32")
        x = layers.Embedding(20, 8)(given)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
        return keras.Model(given, layers.Dense(3, "gelu")(x)), RANDOM.integers(0, 20, (2, 6), np.int32)

    def recurrent():
        given = keras.Input([7, 4])
        return keras.Model(given, layers.GRU(3)(layers.LSTM(5, return_sequences=True)(given))), floats(2, 7, 4)

    return [dense, convolutional, attention, recurrent]


class StockClient(unittest.TestCase):
    def same(self, got, want):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)

    def agrees(self, function, *inputs):
        """`function` takes the device for its remote parts first."""
        self.same(tf.function(function)(WORKER, *inputs), tf.function(function)(CLIENT, *inputs))

    def test_eager_ops(self):
        a, b = floats(3, 4), floats(4, 2)
        compute = lambda: tf.nn.top_k(tf.nn.softmax(tf.matmul(a, b)) + tf.range(2.0), 1)
        with tf.device(WORKER):
            values, indices = compute()
            words = tf.strings.join([tf.constant([b"a\0", b""]), tf.constant(["é", "x" * 300])])
            got = values.numpy(), indices.numpy(), words.numpy()
        self.assertEqual(values.device, WORKER)
        self.same(got[0], compute()[0])
        self.same(got[1], compute()[1])
        self.assertEqual(list(got[2]), [b"a\0\xc3\xa9", b"x" * 300])

    def test_every_dtype_goes_there_and_back(self):
        for (
            dtype
        ) in "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float64 complex64".split():
            for value in [tf.cast([[0, 1], [1, 0]], dtype), tf.cast(1, dtype), tf.zeros([0, 2], dtype)]:
                with tf.device(WORKER):
                    np.testing.assert_array_equal(tf.identity(value).numpy(), value.numpy(), strict=True)

    def test_large_tensors_keep_their_own_values(self):
        for _ in range(4):
            x = floats(1 << 19)
            with tf.device(WORKER):
                np.testing.assert_array_equal(tf.negative(x).numpy(), -x)

    def test_seeded_random_numbers_continue_their_sequence(self):
        draw = lambda: [tf.raw_ops.RandomUniform(shape=[3], dtype=tf.float32, seed=1, seed2=2) for _ in range(2)]
        with tf.device(WORKER):
            got = draw()
        self.same(got, draw())

    def test_a_function_with_control_flow(self):
        @tf.function
        def collatz(n):
            seen = tf.TensorArray(tf.int32, 0, dynamic_size=True)
            while n != 1:
                n = n // 2 if n % 2 == 0 else 3 * n + 1
                seen = seen.write(seen.size(), n)
            return seen.stack()

        with tf.device(WORKER):
            got = collatz(tf.constant(6))
        self.assertEqual((got.device, list(got.numpy())), (WORKER, [3, 10, 5, 16, 8, 4, 2, 1]))

    def test_a_variable_inside_and_outside_its_scope(self):
        with tf.device(WORKER):
            variable = tf.Variable([1.0, 2.0])
            for _ in range(200):
                variable.assign_add([1.0, 1.0])
        self.same(variable.numpy(), [201, 202])
        variable.assign_sub([200.0, 200.0])
        self.same(tf.function(lambda x: variable.assign(variable * x) + 1)(3.0), [4, 7])
        self.same(variable + 1, [4, 7])

    def test_a_table(self):
        with tf.device(WORKER):
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), -1)
            self.same(table.lookup(tf.constant(["b", "c"])), [2, -1])

    def test_keras_models_eagerly_whole_and_split(self):
        for make in models():
            with self.subTest(make.__name__):
                local, x = make()
                with tf.device(WORKER):
                    model = make()[0]
                    model.set_weights(local.get_weights())
                    self.same(model(x), local(x))
                    self.same(tf.function(model)(x), local(x))

                @tf.function
                def split(x):
                    with tf.device(WORKER):
                        y = model(x)
                    with tf.device(CLIENT):
                        return y * 2

                self.same(split(x), local(x) * 2)

    def test_training(self):
        x, y = floats(8, 3), floats(8, 1)

        def train(device):
            with tf.device(device):
                model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_initializer="ones")])
                optimizer = keras.optimizers.Adam(0.1)

                def step():
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean((model(x) - y) ** 2)
                    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
                    return loss

                return [run().numpy() for run in [step, step, *[tf.function(step)] * 3]]

        self.same(train(WORKER), train(CLIENT))

    def test_a_function_that_crosses_back_and_forth(self):
        def function(remote, x):
            for _ in range(3):
                with tf.device(remote):
                    x = tf.tanh(x * x)
                with tf.device(CLIENT):
                    x = tf.sin(x) + 1
            return x

        self.agrees(function, floats(4))

    def test_loops_and_branches_that_span_tasks(self):
        def function(remote, x, turns):
            for turn in tf.range(turns):
                with tf.device(remote):
                    x = tf.tanh(x) + 1
                if turn % 3 == 0:
                    for _ in tf.range(turn):
                        with tf.device(remote):
                            x = x * 0.9
                        with tf.device(CLIENT):
                            x = x + 0.1
                else:
                    with tf.device(CLIENT):
                        x = tf.cos(x)

                def there(op):
                    with tf.device(remote):
                        return op(x)

                x = tf.switch_case(turn % 3, [lambda: there(tf.sin), lambda: x * 2, lambda: there(tf.exp)])
            return x

        x = floats(3)
        for turns in [0, 1, 25]:
            self.agrees(function, x, tf.constant(turns))

    def test_a_tensor_list_crosses_on_every_turn(self):
        def function(remote, turns):
            rows = tf.TensorArray(tf.float32, 6, element_shape=[2])
            for turn in tf.range(turns):
                with tf.device(remote):
                    rows = rows.write(turn, tf.fill([2], tf.cast(turn, tf.float32)))
                with tf.device(CLIENT):
                    rows = rows.write(5, rows.stack()[turn] + 10)
            return rows.stack()

        self.agrees(function, tf.constant(3))

    def test_a_tensor_goes_from_worker_to_worker(self):
        with tf.device(WORKER):
            x = tf.range(4.0) + 1
        with tf.device(OTHER):
            y = x * x
        self.assertEqual(y.device, OTHER)
        self.same(y, [1, 4, 9, 16])

    def test_errors_keep_their_codes_and_the_client_goes_on(self):
        with tf.device(OTHER):
            foreign = tf.Variable(1.0)

        @tf.function
        def elsewhere():
            with tf.device(OTHER):
                return tf.range(3)

        with tempfile.NamedTemporaryFile() as file, tf.device(WORKER):
            for error, words, action in [
                (tf.errors.InvalidArgumentError, "MatMul", lambda: tf.matmul(floats(2, 3), floats(2, 3))),
                (tf.errors.UnimplementedError, "only a loaded model can read", lambda: tf.io.read_file(file.name)),
                (tf.errors.UnimplementedError, "reaches files", lambda: tf.io.matching_files(file.name)),
                (tf.errors.UnimplementedError, "across tasks", tf.function(lambda: foreign + 1)),
                (tf.errors.UnimplementedError, "across tasks", elsewhere),
                (tf.errors.ResourceExhaustedError, "limit", lambda: tf.fill([1 << 20, 1 << 20], 1.0)),
            ]:
                with self.subTest(words), self.assertRaisesRegex(error, words):
                    action().numpy()
                try:
                    tf.experimental.async_clear_error()
                finally:
                    self.same(tf.constant(1.0) + 1, 2)


def main():
    # The stock client has no deadlines.
    faulthandler.dump_traceback_later(300, exit=True)
    command = [sys.argv.pop(1), "worker", "--listen", "127.0.0.1:0"]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        addresses = [worker.stdout.readline().strip() for worker in workers]
        tf.config.experimental_connect_to_cluster(
            tf.train.ClusterSpec({"worker": addresses}), make_master_device_default=False
        )
        passed = unittest.main(exit=False).result.wasSuccessful()
    finally:
        for worker in workers:
            worker.terminate()
        passed = [worker.wait(10) for worker in workers] == [0, 0] and passed
    # TensorFlow's own exit would call the workers again.
    os._exit(0 if passed else 1)


main()
