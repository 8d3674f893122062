"""Times each client against each worker on loopback: TensorFlow's and tensorcast's.

Usage: python remote.py --bin TENSORCAST

Stock servers and clients listen on every interface, so give it a network of its own:
    unshare -rn sh -c 'ip link set lo up; python benches/remote.py --bin target/release/tensorcast'
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")

STOCK_SERVER = Path(__file__).parent.parent / "tests/stock/server.py"
WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
LARGE_BYTES = 16_000_000
CHAIN = 200
SECONDS = 2

Figures = tuple[float, float, float]


def export(folder: Path) -> None:
    import numpy as np
    import tensorflow as tf

    module = tf.Module()
    module.increment = tf.function(lambda x: x + 1.0, input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, str(folder / "model"), module.increment)
    np.save(folder / "small.npy", np.zeros(4, np.float32))
    np.save(folder / "large.npy", np.zeros(LARGE_BYTES // 4, np.float32))


def stock_client(address: str) -> Figures:
    import numpy as np
    import tensorflow as tf

    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": [address]}))
    increment = tf.function(lambda x: x + 1.0)

    def median_time(calls: int, size: int, home: str) -> float:
        times: list[float] = []
        while len(times) < 4 or sum(times[1:]) < SECONDS:
            with tf.device(home):
                x = tf.constant(np.zeros(size, np.float32)) + 0.0
                x.numpy()
            with tf.device(WORKER):
                start = time.perf_counter()
                for _ in range(calls):
                    x = increment(x)
                value = x.numpy()
                times.append(time.perf_counter() - start)
            assert (value == calls).all()
        return statistics.median(times[1:])

    trip, chain = median_time(1, 4, WORKER), median_time(CHAIN, 4, WORKER)
    return trip * 1e6, CHAIN / chain, 2e-6 * LARGE_BYTES / median_time(1, LARGE_BYTES // 4, "/job:localhost")


def our_client(binary: str, folder: Path, address: str) -> Figures:
    def bench(inputs: str, concurrency: int) -> Any:
        command = [binary, "bench", str(folder / "model"), "--inputs", str(folder / inputs), "--json"]
        command += ["--connect", address, "--device", WORKER, "--seconds", str(SECONDS)]
        report = json.loads(subprocess.check_output([*command, "--concurrency", str(concurrency)]))
        assert report["errors"] == 0
        return report

    trip, rate = bench("small.npy", 1)["p50_us"], bench("small.npy", 64)["calls_per_second"]
    return trip, rate, 2 * LARGE_BYTES / bench("large.npy", 1)["p50_us"]


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    with subprocess.Popen(
        [*command, "127.0.0.1:0"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:
        try:
            assert worker.stdout
            yield worker.stdout.readline().strip()
        finally:
            worker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bin", required=True)
    # A process can be TensorFlow's client only once.
    parser.add_argument("--stock-client-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stock_client_of:
        print(json.dumps(stock_client(args.stock_client_of)), flush=True)
        os._exit(0)

    print("| Client | Worker | Round trip, µs | Calls a second | Large tensors, MB/s |")
    print("| --- | --- | ---: | ---: | ---: |")
    workers = {"TensorFlow": [sys.executable, str(STOCK_SERVER)], "tensorcast": [args.bin, "worker", "--listen"]}
    with tempfile.TemporaryDirectory() as scratch:
        export(Path(scratch))
        for worker, command in workers.items():
            with serving(command) as address:
                stock = subprocess.check_output([sys.executable, __file__, *sys.argv[1:], "--stock-client-of", address])
                rows = {"TensorFlow": json.loads(stock), "tensorcast": our_client(args.bin, Path(scratch), address)}
            for client, figures in rows.items():
                print(
                    f"| {client} | {worker} | " + " | ".join(f"{figure:,.0f}" for figure in figures) + " |", flush=True
                )


if __name__ == "__main__":
    main()
