"""Compiles programs for an H100 with XLA's CUDA plugin, on a machine that has no GPU.

    python3 -m pip install --no-deps --target target/cuda jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm
    python3 tests/pjrt/compile_for_gpu.py target/cuda/jax_plugins/xla_cuda13/xla_cuda_plugin.so FOLDER...

Each folder has the programs that `--plugin-dump` wrote, from runs on any plugin.
"""

import argparse
import ctypes
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The fields of XLA's GpuTargetConfigProto, with the figures of an H100 SXM.
H100 = b"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  max_blocks_per_multiprocessor: 32
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.12.0"
}
"""
# A CompileOptionsProto for one replica and one partition.
OPTIONS = bytes.fromhex("1a0420012801")

# Positions in the table of `pjrt_c_api.h`, whose header takes five words.
ERROR_MESSAGE, INITIALIZE, EXECUTABLE_DESTROY, TOPOLOGY_CREATE, COMPILE = 1, 3, 40, 82, 89
HEADER_WORDS = 5

Words = ctypes.Array[ctypes.c_size_t]


class PluginError(Exception):
    pass


def words(*values: int) -> Words:
    return (ctypes.c_size_t * len(values))(*values)


def struct(*fields: int) -> Words:
    """A struct with its size and no extensions first, and zeros for the fields of later versions."""
    count = 2 + len(fields) + 16
    return words(8 * count, 0, *fields, *[0] * 16)


def lend(text: bytes) -> tuple[int, int]:
    """The address and the length of bytes that the caller keeps alive."""
    return ctypes.cast(ctypes.c_char_p(text), ctypes.c_void_p).value or 0, len(text)


class Compiler:
    def __init__(self, plugin: Path) -> None:
        entry = ctypes.CDLL(str(plugin.resolve())).GetPjrtApi
        entry.restype = ctypes.POINTER(ctypes.c_size_t)
        self.table = entry()
        self.call(INITIALIZE)
        settings = [(b"target_config", H100), (b"topology", b"1x1x1")]
        named = words(*(word for name, text in settings for word in (56, 0, *lend(name), 0, *lend(text))))
        self.topology = self.call(TOPOLOGY_CREATE, 0, 0, ctypes.addressof(named), len(settings), 0)[4]

    def invoke(self, index: int, arguments: Words) -> int:
        function = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(self.table[HEADER_WORDS + index])
        return int(function(arguments))

    def call(self, index: int, *fields: int) -> list[int]:
        """Calls one of the plugin's functions, and returns the fields with its outputs filled in."""
        arguments = struct(*fields)
        if error := self.invoke(index, arguments):
            message = struct(error, 0, 0)
            self.invoke(ERROR_MESSAGE, message)
            raise PluginError(ctypes.string_at(message[3], message[4]).decode(errors="replace"))
        return list(arguments[2:])

    def refusal(self, path: Path) -> str | None:
        code, form = path.read_bytes(), b"mlir"
        program = struct(*lend(code), *lend(form))
        try:
            executable = self.call(COMPILE, self.topology, ctypes.addressof(program), *lend(OPTIONS), 0, 0)[5]
        except PluginError as error:
            return f"{path}: {str(error)[:500]}"
        self.call(EXECUTABLE_DESTROY, executable)
        return None


def kinds(path: Path) -> set[str]:
    """Each op of a program with its dtypes and ranks, whatever the sizes."""
    lines = re.findall(r'"(\w+\.\w+)"\(.*? : (\([^()]*\) -> .*)', path.read_text())
    return {op + re.sub(r"\d+x", "?x", types) for op, types in lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--quick", action="store_true", help="skip programs with no new op, dtype or rank")
    arguments = parser.parse_args()
    paths = sorted(path for folder in arguments.folders for path in folder.glob("*.mlir"))
    if not paths:
        sys.exit("the folders have no .mlir files")
    if arguments.quick:
        seen: set[str] = set()
        everything, paths = sorted(((kinds(path), path) for path in paths), key=lambda it: -len(it[0])), []
        for own, path in everything:
            paths += [path] * bool(own - seen)
            seen |= own

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    compiler, failures = Compiler(arguments.plugin), 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for refusal in filter(None, pool.map(compiler.refusal, paths)):
            print(refusal, flush=True)
            failures += 1
    print(f"{len(paths) - failures} of {len(paths)} programs compile for an H100")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
