"""Checks a plugin's device with nothing but the tensorcast binary, and times it against JAX.

    python3 check.py --bin tensorcast --plugin xla_cuda_plugin.so CASE...

Each case is a folder with `model`, `inputs.npz` and `expected.npz`, as benches/make_cases.py writes them. If this
Python has JAX, then JAX's own client runs the very programs that tensorcast gave the plugin, with the inputs
and the results on the host and everything else on the device.
"""

import argparse
import importlib
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

DTYPES = {"i1": "bool", "bf16": "bfloat16"} | {
    f"{short}{bits}": f"{long}{bits}"
    for short, long in [("f", "float"), ("i", "int"), ("ui", "uint")]
    for bits in (8, 16, 32, 64)
}


def time_in_jax(program: Path, inputs: Path, seconds: float) -> float:
    """The median microseconds of one program. Its weights are zeros, which take a device as long as any."""
    jax, numpy = importlib.import_module("jax"), importlib.import_module("numpy")
    jax.config.update("jax_enable_x64", True)
    text, device = program.read_text(), jax.devices()[0]
    executable = device.client.compile_and_load(text, [device])
    given, arguments = list(numpy.load(inputs).values()), []
    for sizes, element in re.findall(r"%\d+: tensor<((?:\d+x)*)(\w+)>", text.splitlines()[1]):
        kind = tuple(map(int, sizes.split("x")[:-1])), jax.numpy.dtype(DTYPES[element])
        at = next((at for at, array in enumerate(given) if (array.shape, array.dtype) == kind), None)
        arguments.append(jax.device_put(numpy.zeros(*kind), device) if at is None else given.pop(at))
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        jax.device_get(executable.execute(jax.device_put(arguments, device)))
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[len(times) // 4 :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("--plugin", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each timing")
    parser.add_argument("cases", type=Path, nargs="*")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # tensorcast's processes need room on the card too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def tensorcast(*words: Any) -> subprocess.CompletedProcess[str]:
        command = [options.bin.resolve(), *words, "--plugin", f"GPU={options.plugin}"]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        print(done.stdout * bool(done.returncode) + done.stderr, end="", file=sys.stderr)
        return done

    has_failed = tensorcast("devices", "--check", "GPU:0").returncode != 0
    print("conformance suite:", "FAILED" if has_failed else "passed")
    print(f"{'case':16}{'results':>9}{'programs':>10}{'CPU:0 µs':>12}{'plugin µs':>12}{'JAX µs':>12}")
    for case in options.cases:
        call = [case / "model", "--inputs", case / "inputs.npz"]
        with tempfile.TemporaryDirectory() as dump:
            expect = ["--expect", case / "expected.npz", "--rtol", "1e-3", "--atol", "1e-4"]
            is_right = tensorcast("run", *call, *expect, "--device", "GPU:0", "--plugin-dump", dump).returncode == 0
            times, programs = [], list(Path(dump).glob("*.mlir"))
            for device in ["CPU:0", "GPU:0"]:
                report = tensorcast("bench", *call, "--device", device, "--seconds", options.seconds, "--json")
                times.append(json.loads(report.stdout or "{}").get("p50_us"))
            # Several programs have the host's work between them, which JAX would be spared.
            is_comparable = len(programs) == 1 and importlib.util.find_spec("jax")
            times.append(time_in_jax(programs[0], case / "inputs.npz", options.seconds) if is_comparable else None)
        figures = "".join(f"{time:12.0f}" if time else f"{'-':>12}" for time in times)
        print(f"{case.name:16}{'right' if is_right else 'WRONG':>9}{len(programs):10}{figures}", flush=True)
        has_failed |= not is_right
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
