"""Tests `tensorcast serve` with the tensorflow-serving-api client, against TensorFlow's own results.

Usage: client.py TENSORCAST
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")

import grpc  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from google.protobuf import json_format, text_format  # noqa: E402
from tensorflow.core.protobuf import saved_model_pb2  # noqa: E402
from tensorflow_serving.apis import (  # noqa: E402
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

TENSORCAST = sys.argv.pop(1)
SHOP = Path(__file__).parent.parent / "fixtures" / "models" / "shop"
DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128 bool"
Code = grpc.StatusCode


def predict_request(model, signature="", **inputs):
    protos = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
    return predict_pb2.PredictRequest(model_spec={"name": model, "signature_name": signature}, inputs=protos)


def weights(*values):
    return [{"features": {"feature": {"weight": {"float_list": {"value": [value]}}}}} for value in values]


class Served(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for version in "1", "02":
            shutil.copytree(SHOP, self.folder / "shop" / version)

    def write(self, name, text):
        (self.folder / "new").write_text(text)
        return (self.folder / "new").rename(self.folder / name)

    def serve(self, *flags):
        """Starts the server, and connects to it without TLS."""
        command = [TENSORCAST, "serve", "--port=any", "--rest_api_port=any", "--settle-time=0s", *flags]
        self.server = self.enterContext(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.addCleanup(self.server.kill)
        self.address = self.server.stdout.readline().split()[-1]
        self.origin = next(line for line in self.server.stdout if line.startswith("REST")).split()[-1]
        self.connect(grpc.insecure_channel(self.address))

    def serve_shop(self, *flags):
        self.serve("--model_name=shop", f"--model_base_path={self.folder / 'shop'}", *flags)

    def connect(self, channel):
        self.channel = self.enterContext(channel)
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(channel)

    def get(self, path):
        with urllib.request.urlopen(self.origin + path) as reply:
            return reply.read().decode()

    def assertFails(self, method, request, code, mention):
        with self.assertRaises(grpc.RpcError) as caught:
            method(request, 60)
        self.assertEqual(caught.exception.code(), code, caught.exception.details())
        self.assertIn(mention, caught.exception.details())

    def price(self, **spec):
        """Returns the version that gives the right price."""
        request = predict_request("shop", good=["plum"])
        request.model_spec.MergeFrom(type(request.model_spec)(**spec))
        reply = self.stub.Predict(request, 60)
        self.assertEqual(list(reply.outputs["price"].float_val), [1.0])
        return reply.model_spec.version.value

    def test_every_dtype_comes_back_as_it_went(self):
        values = {name: tf.cast([[0, 1], [100, 3]], name) for name in DTYPES.split()}
        values |= {
            "string": tf.constant([b"\xff\0", b""]),
            "empty": tf.zeros([2, 0]),
            "signed": tf.constant(-3, tf.int8),
        }
        specs = {name: tf.TensorSpec(None, value.dtype, name) for name, value in values.items()}
        echo = tf.function(lambda **inputs: inputs).get_concrete_function(**specs)
        tf.saved_model.save(tf.Module(), self.folder / "echo" / "1", echo)
        for is_packed in False, True:
            self.serve(
                f"--model_base_path={self.folder / 'echo'}", f"--enable_serialization_as_tensor_content={is_packed}"
            )
            outputs = self.stub.Predict(predict_request("default", **values), 60).outputs
            self.assertEqual(bool(outputs["int64"].tensor_content), is_packed)
            for name, value in values.items():
                got = tf.io.parse_tensor(outputs[name].SerializeToString(), value.dtype)
                self.assertEqual(tf.io.serialize_tensor(got), tf.io.serialize_tensor(value), name)

    def test_each_method(self):
        self.serve_shop(f"--grpc_socket_path={self.folder / 'socket'}")
        self.connect(grpc.insecure_channel(f"unix:{self.folder / 'socket'}", compression=grpc.Compression.Gzip))
        request = predict_request("shop", good=["pear"] * 1000)
        request.output_filter.append("id")
        reply = self.stub.Predict(request, 60)
        self.assertEqual({name: list(it.int64_val) for name, it in reply.outputs.items()}, {"id": [1] * 1000})
        self.assertEqual((reply.model_spec.signature_name, reply.model_spec.version.value), ("serving_default", 2))

        classify, regress = ({"name": "shop", "signature_name": name} for name in ("classify", "regress"))
        examples = {"example_list": {"examples": weights(0.5, 2)}}
        classes = self.stub.Classify(classification_pb2.ClassificationRequest(model_spec=classify, input=examples), 60)
        scored = [[(it.label, it.score) for it in example.classes] for example in classes.result.classifications]
        self.assertEqual(scored, [[("light", 0.75), ("heavy", 0.25)], [("light", 0), ("heavy", 1)]])
        shared = {"example_list_with_context": {"examples": [{}, {}], "context": weights(3)[0]}}
        values = self.stub.Regress(regression_pb2.RegressionRequest(model_spec=regress, input=shared), 60)
        self.assertEqual([it.value for it in values.result.regressions], [3.5, 3.5])
        tasks = [
            {"model_spec": it, "method_name": f"tensorflow/serving/{it['signature_name']}"}
            for it in (regress, classify)
        ]
        both = self.stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=tasks, input=examples), 60).results
        self.assertEqual([it.value for it in both[0].regression_result.regressions], [2.25, 3])
        self.assertEqual(both[1].classification_result, classes.result)

        saved = saved_model_pb2.SavedModel.FromString((SHOP / "saved_model.pb").read_bytes())
        expected = get_model_metadata_pb2.SignatureDefMap(signature_def=saved.meta_graphs[0].signature_def)
        request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=classify, metadata_field=["signature_def"])
        signatures = get_model_metadata_pb2.SignatureDefMap()
        self.assertTrue(self.stub.GetModelMetadata(request, 60).metadata["signature_def"].Unpack(signatures))
        self.assertEqual(signatures, expected)
        options = {"always_print_fields_with_no_presence": True, "preserving_proto_field_name": True}
        as_json = json.loads(self.get("/v1/models/shop/metadata"))["metadata"]["signature_def"]
        self.assertEqual(as_json, json_format.MessageToDict(expected, **options))
        status = self.models.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec=classify), 60)
        self.assertEqual(json.loads(self.get("/v1/models/shop")), json_format.MessageToDict(status, **options))

    def test_errors(self):
        self.serve_shop()
        surplus, misplaced, filtered = (predict_request("shop", "invert", x=[[1.0]]) for _ in range(3))
        surplus.inputs["x"].float_val.append(2)
        misplaced.inputs["x"].double_val.append(2)
        filtered.output_filter.append("z")
        for request, code, mention in [
            (predict_request("absent"), Code.NOT_FOUND, "Servable not found for request: Latest(absent)"),
            (predict_request("shop", "né\n"), Code.INVALID_ARGUMENT, 'no signature "né\\n"'),
            (predict_request("shop"), Code.INVALID_ARGUMENT, 'no value was given for "good"'),
            (predict_request("shop", good=[1]), Code.INVALID_ARGUMENT, "must have dtype string"),
            (surplus, Code.INVALID_ARGUMENT, 'input "x": float_val has 2 values'),
            (misplaced, Code.INVALID_ARGUMENT, "double_val"),
            (filtered, Code.INVALID_ARGUMENT, 'output_filter names "z"'),
        ]:
            self.assertFails(self.stub.Predict, request, code, mention)

    def test_padded_batches_give_tensorflows_results(self):
        parameters = self.write("batching", "max_batch_size { value: 8 } allowed_batch_sizes: [2, 8]")
        self.serve_shop("--enable_batching", f"--batching_parameters_file={parameters}", "--pad=ids=0", "--pad=mask=0")
        tokens = tf.saved_model.load(SHOP).signatures["tokens"]

        def check(seed):
            random = np.random.default_rng(seed)
            ids, mask = random.integers(0, [[[9]], [[2]]], (2, 1, random.integers(4, 65)), np.int32)
            outputs = self.stub.Predict(predict_request("shop", "tokens", ids=ids, mask=mask), 60).outputs
            for name, expected in tokens(ids=ids, mask=mask).items():
                np.testing.assert_array_equal(tf.make_ndarray(outputs[name]), expected, strict=True)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(check, range(200)))

    def test_the_configuration_changes_by_file_and_by_rpc(self):
        def config(version):
            return f"""model_config_list {{ config {{ name: "shop" base_path: "{self.folder / "shop"}"
                model_version_policy {{ all {{}} }} version_labels {{ key: "stable" value: {version} }} }} }}"""

        monitoring = self.write("monitoring", 'prometheus_config { enable: true path: "/:a/{b}" }')
        flags = "--model_config_file_poll_wait_seconds=1", f"--monitoring_config_file={monitoring}", "--allow-reload"
        self.serve(f"--model_config_file={self.write('models', config(1))}", *flags)
        self.assertEqual(
            (self.price(), self.price(version={"value": 1}), self.price(version_label="stable")), (2, 1, 1)
        )
        self.assertIn(':tensorflow:serving:request_count{model_name="shop",status="OK"} 3', self.get("/:a/{b}"))
        self.write("models", config(2))
        deadline = time.monotonic() + 120
        while self.price(version_label="stable") != 2:
            self.assertLess(time.monotonic(), deadline)

        reload = text_format.Parse(f"config {{ {config(1)} }}", model_management_pb2.ReloadConfigRequest())
        self.assertEqual(self.models.HandleReloadConfigRequest(reload, 60).status.error_code, 0)
        reload.config.model_config_list.config[0].base_path = str(self.folder / "absent")
        self.assertFails(self.models.HandleReloadConfigRequest, reload, Code.NOT_FOUND, "cannot be read")
        self.assertEqual(self.price(version_label="stable"), 1)

    def test_a_health_watch_is_told_of_a_drain(self):
        self.serve_shop()
        statuses = self.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", 60)
        self.assertEqual(next(statuses), b"\x08\x01")
        self.server.terminate()
        self.assertEqual((list(statuses), self.server.wait(60)), ([b"\x08\x02"], 0))

    def test_tls_can_ask_for_a_clients_certificate(self):
        def identity(name):
            key, certificate = self.folder / f"{name}.key", self.folder / f"{name}.pem"
            command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj".split()
            extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE".split()
            files = "-keyout", key, "-out", certificate
            subprocess.run([*command, f"/CN={name}", *extensions, *files], check=True, capture_output=True)
            return key.read_bytes(), certificate.read_bytes()

        server, client = identity("server"), identity("client")
        fields = zip(("server_key", "server_cert", "custom_ca"), (*server, client[1]))
        text = "".join(f"{name}: {json.dumps(pem.decode())}\n" for name, pem in fields) + "client_verify: true"
        self.serve_shop(f"--ssl_config_file={self.write('ssl', text)}")
        self.assertFails(self.stub.Predict, predict_request("shop"), Code.UNAVAILABLE, "")
        self.connect(grpc.secure_channel(self.address, grpc.ssl_channel_credentials(server[1])))
        self.assertFails(self.stub.Predict, predict_request("shop"), Code.UNAVAILABLE, "")
        self.connect(grpc.secure_channel(self.address, grpc.ssl_channel_credentials(server[1], *client)))
        self.assertEqual(self.price(), 2)


if __name__ == "__main__":
    unittest.main()
