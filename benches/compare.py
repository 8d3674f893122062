"""Time SavedModel cases on tensorcast and its peers, side by side.

    compare.py --bin target/release/tensorcast CASE_DIR...

Each engine runs in a process of its own, in alternating rounds; its best round counts. A float32
engine's result is checked against expected.npz before it is timed. An engine's `error` is its largest
relative distance from an output there. The make_*.py scripts write the cases. The peers:

    tf-c       libtensorflow through its C API, as the `tensorflow` crate calls it
    tf-python  the loaded signature, called from Python
    ort        onnxruntime, where the case has a model.onnx
    openvino   OpenVINO in float32, from that model.onnx or else from the SavedModel

and, to set against `--precision`:

    openvino-bf16  OpenVINO's default on a processor with bfloat16 instructions
    ort-int8       onnxruntime's dynamic quantization of the matrix products

`first ms` runs from the start of the process to its first result, less the interpreter's start.
"""

import argparse
import ctypes
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Figures = dict[str, float]
Call = Callable[[], object]
Job = dict[str, Any]
PEERS = ("tf-c", "tf-python", "ort", "openvino")
REDUCED = ("openvino-bf16", "ort-int8")
TF_DTYPES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 10}


class Output(ctypes.Structure):
    _fields_ = [("operation", ctypes.c_void_p), ("index", ctypes.c_int)]


def tf_c(folder: Path, inputs: Arrays, job: Job) -> tuple[Call, list[np.ndarray]]:
    package = importlib.util.find_spec("tensorflow")
    assert package and package.origin, "TensorFlow is not installed"
    root = Path(package.origin).parent
    lib = ctypes.CDLL(str(root / "libtensorflow_cc.so.2"))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t

    def c(name: str, *args: object, returns: type = pointer) -> Any:
        function = getattr(lib, name)
        function.restype = returns
        value = function(*args)
        return pointer(value) if returns is pointer else value

    def check() -> None:
        if c("TF_GetCode", status, returns=ctypes.c_int):
            raise RuntimeError(c("TF_Message", status, returns=ctypes.c_char_p).decode())

    def endpoints(names: list[str]) -> ctypes.Array:
        parts = [name.split(":") for name in names]
        found = [Output(c("TF_GraphOperationByName", graph, op.encode()), int(i)) for op, i in parts]
        return (Output * len(found))(*found)

    def tensor(array: np.ndarray) -> ctypes.c_void_p:
        dims = (ctypes.c_int64 * array.ndim)(*array.shape)
        made = c("TF_AllocateTensor", TF_DTYPES[array.dtype.name], dims, array.ndim, size(array.nbytes))
        ctypes.memmove(c("TF_TensorData", made), array.tobytes(), array.nbytes)
        return made

    status, options, graph = c("TF_NewStatus"), c("TF_NewSessionOptions"), c("TF_NewGraph")
    config = bytes.fromhex(job["config"])
    c("TF_SetConfig", options, config, size(len(config)), status)
    session = c(
        "TF_LoadSessionFromSavedModel",
        options,
        None,
        str(folder / "model").encode(),
        (ctypes.c_char_p * 1)(b"serve"),
        1,
        graph,
        None,
        status,
    )
    check()
    feeds, fetches = endpoints(list(job["feeds"].values())), endpoints(list(job["fetches"].values()))
    values = (pointer * len(feeds))(*[tensor(inputs[name]) for name in job["feeds"]])
    run, delete = lib.TF_SessionRun, lib.TF_DeleteTensor
    delete.argtypes = [pointer]
    results_type, n_feeds, n_fetches = pointer * len(fetches), len(feeds), len(fetches)

    def call(keep: bool = False) -> ctypes.Array:
        results = results_type()
        run(session, None, feeds, values, n_feeds, fetches, results, n_fetches, None, 0, None, status)
        if not keep:
            for result in results:
                delete(result)
        return results

    first = call(keep=True)
    check()
    expected = np.load(folder / "expected.npz")
    return call, [
        np.frombuffer(
            ctypes.string_at(c("TF_TensorData", pointer(result)), expected[name].nbytes), expected[name].dtype
        ).reshape(expected[name].shape)
        for name, result in zip(job["fetches"], first)
    ]


def tf_python(folder: Path, inputs: Arrays, job: Job) -> tuple[Call, list[np.ndarray]]:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(job["threads"])
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    model = tf.saved_model.load(str(folder / "model"))
    tensors = {name: tf.constant(array) for name, array in inputs.items()}

    def call() -> dict:
        return model.signatures[job["signature"]](**tensors)

    first = call()
    return call, [first[name].numpy() for name in job["fetches"]]


def ort(folder: Path, inputs: Arrays, job: Job, int8: bool = False) -> tuple[Call, list[np.ndarray]]:
    import onnxruntime

    path = folder / ("model.int8.onnx" if int8 else "model.onnx")
    if not path.exists():
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(folder / "model.onnx", path, ["MatMul", "Gemm", "LSTM"], per_channel=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(str(path), options)
    names = list(job["fetches"])

    def call() -> list[np.ndarray]:
        return session.run(names, inputs)

    return call, call()


def openvino(folder: Path, inputs: Arrays, job: Job, precision: str = "f32") -> tuple[Call, list[np.ndarray]]:
    import openvino

    core, onnx = openvino.Core(), folder / "model.onnx"
    model = core.read_model(onnx if onnx.exists() else folder / "model")
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": job["threads"]}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    request.infer(inputs)
    return lambda: request.infer(share_outputs=True), [request.get_tensor(name).data for name in job["fetches"]]


ENGINES: dict[str, Callable[[Path, Arrays, Job], tuple[Call, list[np.ndarray]]]] = {
    "tf-c": tf_c,
    "tf-python": tf_python,
    "ort": ort,
    "openvino": openvino,
    "openvino-bf16": functools.partial(openvino, precision="bf16"),
    "ort-int8": functools.partial(ort, int8=True),
}


def error(results: Arrays, folder: Path) -> float:
    """Generated tokens can differ even in number, which counts as infinitely far."""

    def distance(got: np.ndarray, wanted: np.ndarray) -> float:
        if got.shape != wanted.shape:
            return float("inf")
        return float(np.linalg.norm(got.astype(np.float64) - wanted) / np.linalg.norm(wanted))

    return max(distance(results[name], wanted) for name, wanted in np.load(folder / "expected.npz").items())


def time_calls(call: Call, seconds: float, concurrency: int) -> Figures:
    samples: list[float] = []

    def loop(until: float) -> None:
        while True:
            start = time.perf_counter()
            call()
            end = time.perf_counter()
            samples.append(end - start)
            if end > until:
                return

    loop(time.perf_counter() + seconds / 4)
    samples.clear()
    start = time.perf_counter()
    threads = [threading.Thread(target=loop, args=(start + seconds,)) for _ in range(concurrency)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return {
        "p50_us": statistics.median(samples) * 1e6,
        "calls_per_second": len(samples) / (time.perf_counter() - start),
    }


def child(job: Job) -> None:
    folder = Path(job["folder"])
    inputs = dict(np.load(folder / "inputs.npz"))
    start = time.perf_counter()
    call, first = ENGINES[job["engine"]](folder, inputs, job)
    first_result_ms = (time.perf_counter() - start) * 1e3
    results = dict(zip(job["fetches"], first))
    if job["engine"] not in REDUCED:
        check(results, folder, rtol=1e-2, atol=1e-3)
    figures = {"first_result_ms": first_result_ms, "error": error(results, folder)}
    print(json.dumps(time_calls(call, job["seconds"], job["concurrency"]) | figures))


def check(results: Arrays, folder: Path, rtol: float, atol: float) -> None:
    """A case may allow more than these tolerances."""
    case = json.loads((folder / "case.json").read_text())
    for name, wanted in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(
            results[name], wanted, max(rtol, case.get("rtol", 0)), max(atol, case.get("atol", 0))
        )


def describe(folders: list[str], threads: int) -> None:
    """Print what the peers need to know of each case. Runs apart, so that the parent stays small."""
    from tensorflow.core.protobuf import config_pb2, saved_model_pb2

    config = config_pb2.ConfigProto(device_count={"CPU": 2}, intra_op_parallelism_threads=threads)
    jobs = []
    for folder in folders:
        case = json.loads(Path(folder, "case.json").read_text())
        name = case.get("signature") or "serving_default"
        saved = saved_model_pb2.SavedModel.FromString(Path(folder, "model/saved_model.pb").read_bytes())
        signature = saved.meta_graphs[0].signature_def[name]
        wanted = np.load(Path(folder, "expected.npz")).files
        jobs.append(
            {
                "folder": folder,
                "signature": name,
                "cpus": case.get("cpus", 1),
                "config": config.SerializeToString().hex(),
                "feeds": {key: info.name for key, info in signature.inputs.items()},
                "fetches": {key: signature.outputs[key].name for key in wanted},
            }
        )
    print(json.dumps(jobs))


def measure(command: list[str]) -> Figures | None:
    environment = os.environ | {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    return None if status else json.loads(output) | {"peak_rss_mb": usage.ru_maxrss / 1024}


def command_for(engine: str, job: Job, args: argparse.Namespace) -> list[str]:
    if engine != "tensorcast":
        settings = {"engine": engine, "threads": args.threads, "seconds": args.seconds, "concurrency": args.concurrency}
        return [sys.executable, __file__, "--child", json.dumps(job | settings)]
    load = ["--seconds", str(args.seconds), "--concurrency", str(args.concurrency)]
    return [args.bin, "bench", *our_flags(job, args), *load, "--json"]


def our_flags(job: Job, args: argparse.Namespace) -> list[str]:
    model = [f"{job['folder']}/model", "--signature", job["signature"], "--inputs", f"{job['folder']}/inputs.npz"]
    return [*model, "--cpus", str(job["cpus"]), "--threads", str(args.threads), "--precision", args.precision]


def our_error(job: Job, args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([args.bin, "run", *our_flags(job, args), "--outputs", f"{scratch}/out.npz"], check=True)
        results = dict(np.load(f"{scratch}/out.npz"))
    if args.precision == "f32":
        check(results, Path(job["folder"]), rtol=1e-4, atol=2e-4)
    return error(results, Path(job["folder"]))


def compare(job: Job, args: argparse.Namespace) -> dict[str, Figures]:
    has_onnx = Path(job["folder"], "model.onnx").exists()
    peers = [peer for peer in args.peers.split(",") if peer and (has_onnx or not peer.startswith("ort"))]
    engines = ["tensorcast"] * bool(args.bin) + peers
    ours = {"error": our_error(job, args)} if args.bin else {}
    best: dict[str, Figures] = {}
    for _ in range(args.rounds):
        for engine in engines:
            figures = measure(command_for(engine, job, args))
            if figures is None:
                print(f"{job['folder']}: {engine} failed", file=sys.stderr)
            elif engine not in best or figures["calls_per_second"] > best[engine]["calls_per_second"]:
                best[engine] = ours | figures
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--bin", help="the tensorcast binary; without it, only the peers run")
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--precision", default="f32", help="passed on to tensorcast")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--describe", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(json.loads(args.child))
    if args.describe:
        return describe(args.cases, args.threads)

    described = subprocess.run(
        [sys.executable, __file__, "--describe", f"--threads={args.threads}", *args.cases],
        env=os.environ | {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"},
        stdout=subprocess.PIPE,
        check=True,
    )
    results = {Path(job["folder"]).name: compare(job, args) for job in json.loads(described.stdout)}
    if args.json:
        return print(json.dumps(results))
    print(
        f"{'case':<26}{'engine':<14}{'p50 us':>12}{'calls/s':>12}{'first ms':>10}{'RSS MB':>8}{'error':>9}  our speed-up"
    )
    for case, engines in results.items():
        ours = engines.get("tensorcast")
        for engine, f in engines.items():
            ratio = f"{ours['calls_per_second'] / f['calls_per_second']:.2f}x" if ours and f is not ours else ""
            print(
                f"{case:<26}{engine:<14}{f['p50_us']:>12.1f}{f['calls_per_second']:>12.1f}"
                f"{f['first_result_ms']:>10.0f}{f['peak_rss_mb']:>8.0f}{f['error']:>9.1e}{ratio:>14}"
            )


if __name__ == "__main__":
    main()
