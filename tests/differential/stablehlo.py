"""Runs StableHLO's own test programs, each as a graph with one XlaCallModule. It needs jax.

    python stablehlo.py --bin path/to/tensorcast path/to/openxla/stablehlo [--only REGEX] [--work FOLDER]

A program's checks become the results of its `main`, and are compared here within their own tolerances.
The programs with open sizes have no checks, so XLA gives their answers. The script fails if a result is
wrong, or if fewer than 95% of the programs pass among those whose dtypes tensorcast has.
"""

import argparse
import io
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")

import jax
import numpy as np
from jax._src.interpreters.mlir import make_ir_context
from jax.extend import backend, mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from jaxlib.mlir.passmanager import PassManager

stablehlo.register_stablehlo_passes()

GOAL = 0.95
OPEN_SIZE = 3
BFLOAT16 = np.dtype(jax.numpy.bfloat16)
# Each element type has a dtype in NumPy and a number in TensorFlow.
ELEMENTS: dict[str, tuple[np.dtype, int]] = {
    "f32": (np.dtype("float32"), 1),
    "f64": (np.dtype("float64"), 2),
    "i32": (np.dtype("int32"), 3),
    "ui8": (np.dtype("uint8"), 4),
    "i16": (np.dtype("int16"), 5),
    "i8": (np.dtype("int8"), 6),
    "complex<f32>": (np.dtype("complex64"), 8),
    "i64": (np.dtype("int64"), 9),
    "i1": (np.dtype("bool"), 10),
    "bf16": (BFLOAT16, 14),
    "ui16": (np.dtype("uint16"), 17),
    "complex<f64>": (np.dtype("complex128"), 18),
    "f16": (np.dtype("float16"), 19),
    "ui32": (np.dtype("uint32"), 22),
    "ui64": (np.dtype("uint64"), 23),
}
MISSING_DTYPE = re.compile(r"[<x](f[468]E\w+|u?i[24]|tf32|!quant)\b")
PASSED, REFUSED, INEXACT, WRONG = "passed", "refused by name", "missed the tolerance for a known reason", "wrong"
NO_DTYPE, NO_CHECK, PARALLEL = "skipped for a dtype", "skipped with nothing to check", "skipped as multi-process"

# The programs whose tolerances admit only one implementation's rounding, by the reason. They do not count as passed.
ROUNDING = {
    "its terms cancel, and are summed in another order or precision": (
        "conv_general_dilated_float32_2_3_9_float32_12_1_3|cumlogsumexp_float16_8_9|cumprod_complex64_8_9"
        "|cumsum_(bfloat16|complex64)_8_9|dot_general_(b?float16|u?int16|int64|uint8)_4_3_complex64_3_6"
        "|reduce_window_add_(float32_12_12|float64_4_6)|scatter_add_float16_3_5_4_float16_3_2_4"
        "|fft_(complex64|complex128|float32|float64)_14_15_16_17|triangular_solve_float32_2_8_8_float32_2_10_8"
    ),
    "its own answer is no nearer to the exact one": (
        "(cosh|sinh)_float32_20_20_chlo|pow_complex64_20_30_complex64_20_30|sin_complex64_20_20|tanh_float32_20_20"
    ),
}
# In each of these one element is the one that XLA gives on a CPU, and not the interpreter's.
AS_IN_XLA = {
    "a denormal number counts as zero": r"(ceil|floor)(\.[023]|_qi8\.[03])",
    "NaN stays NaN in a format with no mantissa": r"reduce_precision\.1",
}


@dataclass
class Check:
    """An element passes if it is within the distance, or within the units in the last place."""

    expected: np.ndarray
    distance: float = 0.0
    ulps: int = 0


@dataclass
class Case:
    name: str
    skipped: str = ""
    graph: bytes = b""
    inputs: list[np.ndarray] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    is_parallel: bool = False


def varint(number: int) -> bytes:
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encoded(number: int, value: int | str | bytes) -> bytes:
    """Encodes a field of a protobuf message, since TensorFlow takes long to import."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def graph_def(module: bytes, signature: ir.FunctionType) -> bytes:
    def node(name: str, op: str, inputs: list[str], **attrs: bytes) -> bytes:
        fields = [encoded(1, name), encoded(2, op), *(encoded(3, source) for source in inputs)]
        fields += [encoded(5, encoded(1, key) + encoded(2, value)) for key, value in attrs.items()]
        return encoded(1, b"".join(fields))

    def dtype(of: ir.Type) -> bytes:
        return encoded(6, ELEMENTS[str(of.element_type)][1])

    def shape(of: ir.Type) -> bytes:
        return encoded(7, b"".join(encoded(2, encoded(1, max(size, -1))) for size in of.shape))

    inputs = {f"x{n}": of for n, of in enumerate(signature.inputs)}
    nodes = [node(name, "Placeholder", [], dtype=dtype(of), shape=shape(of)) for name, of in inputs.items()]
    return b"".join(nodes) + node(
        "call",
        "XlaCallModule",
        list(inputs),
        module=encoded(2, module),
        version=encoded(3, 9),
        platforms=encoded(1, encoded(2, "CPU")),
        Tin=encoded(1, b"".join(map(dtype, signature.inputs))),
        Tout=encoded(1, b"".join(map(dtype, signature.results))),
        Sout=encoded(1, b"".join(map(shape, signature.results))),
    )


def to_array(op: ir.Operation) -> np.ndarray:
    """Reads a constant from its printed form, since the bindings convert only some element types."""
    dtype, shape = ELEMENTS[str(op.result.type.element_type)][0], op.result.type.shape
    if dtype.kind in "biu":
        return np.array(op.attributes["value"]).astype(dtype).reshape(shape)
    part = np.zeros(0, dtype).real.dtype
    text = op.get_asm(use_local_scope=True).split("dense<")[1].split(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype).reshape(shape)
    numbers = [
        np.array(int(word, 16), f"u{part.itemsize}").view(part) if "x" in word else np.array(float(word), part)
        for word in re.findall(r"[-+.\w]+", text)
    ]
    return np.resize(np.array(numbers, part).view(dtype), shape)


def in_generic_syntax(text: str) -> str:
    """Respells the ops of the check dialect, which jaxlib does not know."""
    tensor, tolerance = (
        r"tensor<(?:[^<>]|<[^<>]*>)*>",
        r"(?:,\s*tolerance = ([-+.\w]+)|\s*\{tolerance = ([-+.\w]+).*\})?",
    )

    def with_constant(match: re.Match[str]) -> str:
        op, actual, value, of, *distances = match.groups()
        expected = f"%expected{match.start()}"
        tolerance = "".join(f", tolerance = {distance}" for distance in distances if distance)
        return f"{expected} = stablehlo.constant {value} : {of}\n{op} {actual}, {expected}{tolerance} : {of}"

    text = re.sub(r"//.*", "", text)
    text = re.sub(r'"(check\.\w+_const)"\((%\S+)\) <\{value = (.*)\}> :.*', r"\1 \2, \3", text)
    text = re.sub(rf"(check\.\w+)_const (%\S+),\s*(dense<[^>]*>)\s*:\s*({tensor}){tolerance}", with_constant, text)
    return re.sub(
        rf"(check\.expect\w+) (%\S+), (%[\w#]+)(?:, (\w+ = [-+.\w]+))? : ({tensor})(?:, {tensor})?",
        r'"\1"(\2, \3) {\4} : (\5, \5) -> ()',
        text,
    )


def ops_of(function: ir.OpView) -> list[ir.Operation]:
    return [op.operation for op in function.regions[0].blocks[0].operations]


def constant(value: ir.Value, functions: dict[str, ir.OpView]) -> np.ndarray | None:
    """Returns the value if it is a constant, or what a function returns as one."""
    op = value.owner.operation
    if op.name == "func.call":
        returned = ops_of(functions[op.attributes["callee"].value])[-1].operands
        return constant(returned[ir.OpResult(value).result_number], functions)
    return to_array(op) if op.name == "stablehlo.constant" else None


def as_check(op: ir.Operation, functions: dict[str, ir.OpView]) -> tuple[ir.Value, Check] | None:
    """The tolerances that a check leaves out are those of StableHLO's interpreter."""
    is_call = op.name == "stablehlo.custom_call"
    name = op.attributes["call_target_name"].value if is_call else op.name
    if not name.startswith("check."):
        return None
    actual, expected = op.operands[0], constant(op.operands[1], functions)
    if expected is None:
        actual, expected = op.operands[1], constant(op.operands[0], functions)
    assert expected is not None, "a check compares two computed values"

    def given(attribute: str, default: float) -> float:
        return op.attributes[attribute].value if attribute in op.attributes else default

    if "close" in name:
        return actual, Check(expected, ulps=int(given("max_ulp_difference", 3)))
    if "almost" in name:
        return actual, Check(expected, distance=given("tolerance", 1e-3 if is_call else 1e-4))
    return actual, Check(expected, distance=1e-4 if name == "check.eq" else 0.0)


def storable(of: ir.Type) -> ir.Type:
    """NumPy's files have no bfloat16, so such values go in and out as their bits."""
    is_bfloat16 = str(of.element_type) == "bf16"
    return ir.RankedTensorType.get(of.shape, ir.IntegerType.get_unsigned(16)) if is_bfloat16 else of


def call_in_turn(op: ir.Operation, functions: dict[str, ir.OpView]) -> None:
    """Replaces a grid of processes with calls, which is enough for its collective ops to be refused."""
    operands, results = list(op.operands), []
    with ir.InsertionPoint(op):
        for program in (program for row in op.attributes["programs"] for program in row):
            function = functions[program.value]
            count = len(function.type.inputs)
            results += func.CallOp(function, operands[:count]).results
            del operands[:count]
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def return_checks(case: Case, main: ir.OpView, functions: dict[str, ir.OpView]) -> None:
    """Makes `main` return what it checks. Its inputs become arguments, so that they are not folded."""
    block, results = main.regions[0].blocks[0], []
    for op in ops_of(main):
        if op.name == "interpreter.run_parallel":
            case.is_parallel = True
            call_in_turn(op, functions)
    for op in ops_of(main):
        if found := as_check(op, functions):
            results.append(found[0])
            case.checks.append(found[1])
            op.erase()
    for op in ops_of(main):
        if op.name == "func.call" and op.attributes["callee"].value == "inputs":
            for value in op.results:
                if (array := constant(value, functions)) is not None:
                    case.inputs.append(array)
                    value.replace_all_uses_with(block.add_argument(value.type, ir.Location.unknown()))
    finish(main, results)


def finish(main: ir.OpView, results: list[ir.Value]) -> None:
    """Makes `main` return these values, and take and give bfloat16 as its bits."""
    block = main.regions[0].blocks[0]
    for argument in block.arguments:
        if (own := argument.type) != storable(own):
            argument.set_type(storable(own))
            with ir.InsertionPoint.at_block_begin(block):
                view = stablehlo.bitcast_convert(own, argument)
            argument.replace_all_uses_except(view, view.owner.operation)
            results = [view if value == argument else value for value in results]
    ops_of(main)[-1].erase()
    with ir.InsertionPoint(block):
        results = [
            it if it.type == storable(it.type) else stablehlo.bitcast_convert(storable(it.type), it) for it in results
        ]
        func.ReturnOp(results)
    signature = ir.FunctionType.get([value.type for value in block.arguments], [value.type for value in results])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    main.attributes["sym_name"] = ir.StringAttr.get("main")
    if "res_attrs" in main.attributes:
        del main.attributes["res_attrs"]


def ask_xla(case: Case, text: str, signature: ir.FunctionType) -> None:
    """Runs a program with open sizes on XLA. The int64 scalars that it takes are those sizes."""
    random, module = np.random.default_rng(0), ir.Module.parse(text.replace("public @main", "private @open"))
    fixed = [
        ir.RankedTensorType.get([OPEN_SIZE if n < 0 else n for n in of.shape], of.element_type)
        for of in signature.inputs
    ]
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ir.FunctionType.get(fixed, signature.results))
    with ir.InsertionPoint(main.add_entry_block()):
        operands = []
        for argument, of in zip(main.arguments, signature.inputs, strict=True):
            if str(of) == "tensor<i64>":
                case.inputs.append(np.array(OPEN_SIZE, "int64"))
                operands.append(stablehlo.constant(ir.DenseElementsAttr.get(case.inputs[-1])))
                continue
            dtype, shape = ELEMENTS[str(of.element_type)][0], argument.type.shape
            drawn = random.integers(0, 3, shape) if dtype.kind in "biu" else random.uniform(0.1, 2, shape)
            case.inputs.append(np.asarray(drawn).astype(dtype))
            operands.append(stablehlo.convert(of, argument))
        func.ReturnOp(func.CallOp(list(signature.results), "open", operands).results)
    client = backend.get_backend()
    try:
        refined = mlir.refine_polymorphic_shapes(bytecode(module), validate_static_shapes=True)
        program = client.compile_and_load(refined, client.devices()[:1], backend.get_compile_options(1, 1))
        answers = program.execute([jax.device_put(array) for array in case.inputs])
    except jax.errors.JaxRuntimeError:
        # The program's sizes cannot all be the same, or XLA has dropped one of its custom calls.
        return
    case.checks = [Check(np.asarray(answer), distance=1e-4, ulps=3) for answer in answers]


def bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def portable(module: ir.Module, text: str) -> bytes:
    """Ops of CHLO are lowered as JAX lowers them for an export, except one that it cannot export."""
    version = stablehlo.get_current_version()
    if "chlo.scan" in text:
        PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
    elif "chlo." in text:
        return mlir.serialize_portable_artifact(bytecode(module), version)
    return stablehlo.serialize_portable_artifact(module, version)


def prepare(name: str, text: str) -> Case:
    case, text = Case(name), in_generic_syntax(text)
    has_open_sizes = name.startswith("testdata/dynamic/")
    if MISSING_DTYPE.search(text):
        return Case(name, NO_DTYPE)
    if "interpreter.probe" in text or not (has_open_sizes or "check." in text):
        return Case(name, NO_CHECK)
    with make_ir_context() as context, ir.Location.unknown():
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(text)
        functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
        main = functions.get("main") or next(iter(functions.values()))
        if has_open_sizes:
            ask_xla(case, text, main.type)
            finish(main, list(ops_of(main)[-1].operands))
        else:
            return_checks(case, main, functions)
        if not case.checks:
            return Case(name, NO_CHECK)
        signature = main.type
        case.graph = graph_def(portable(module, text), signature)
    return case


def cases(checkout: Path, only: str, work: Path) -> Iterator[Case]:
    root = checkout / "stablehlo"
    for path in sorted([*root.glob("testdata/**/*.mlir"), *root.glob("tests/interpret/**/*.mlir")]):
        name = str(path.relative_to(root).with_suffix(""))
        if not re.search(only, name):
            continue
        kept = work / f"{name.replace('/', '-')}.pickle"
        if not kept.exists():
            parts = re.split(r"^[/ ]+-----.*", path.read_text(), flags=re.MULTILINE)
            names = [f"{name}.{n}" for n in range(len(parts))] if len(parts) > 1 else [name]
            kept.write_bytes(pickle.dumps(list(map(prepare, names, parts))))
        yield from pickle.loads(kept.read_bytes())


def ulps_apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sign = np.uint64(1 << (8 * a.itemsize - 1))
    x: np.ndarray = a.view(f"u{a.itemsize}").astype("uint64")
    y: np.ndarray = b.view(f"u{b.itemsize}").astype("uint64")
    low, high = np.minimum(x & ~sign, y & ~sign), np.maximum(x & ~sign, y & ~sign)
    return np.where(x & sign == y & sign, high - low, high + low)


def mismatch(actual: np.ndarray, check: Check) -> str:
    expected = check.expected
    if expected.dtype == BFLOAT16 and actual.dtype == "uint16":
        actual = actual.view(BFLOAT16)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} is not {expected.dtype}{expected.shape}"
    actual, expected = (array.ravel().view(array.real.dtype) for array in (actual, expected))
    with np.errstate(all="ignore"):
        agree = actual == expected
        if expected.dtype.kind not in "biu":
            distance = abs(actual.astype("float64") - expected.astype("float64"))
            is_near = (distance <= check.distance) | (ulps_apart(actual, expected) <= check.ulps)
            agree |= np.isnan(actual) & np.isnan(expected) | np.isfinite(actual) & np.isfinite(expected) & is_near
    if agree.all():
        return ""
    at = agree.argmin()
    return (
        f"{(~agree).sum()} of {agree.size} differ by more than {check.distance} or {check.ulps} ulps; "
        f"number {at} is {actual[at]!s}, not {expected[at]!s}"
    )


def listed(reasons: dict[str, str], name: str) -> str:
    return next((reason for reason, names in reasons.items() if re.fullmatch(names, name)), "")


def known_reason(name: str, actual: np.ndarray, expected: np.ndarray) -> str:
    """Even a program that is known to differ must do so only as far as its reason explains."""
    name, epsilon = name.rsplit("/")[-1], float(jax.numpy.finfo(expected.dtype).eps)
    actual, expected = (array.astype("complex128") for array in (actual.view(expected.dtype), expected))
    if (~np.isclose(actual, expected, equal_nan=True)).sum() == 1 and (reason := listed(AS_IN_XLA, name)):
        return reason
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    is_near = np.allclose(actual, expected, rtol=0, atol=min(16 * epsilon, 0.01) * largest)
    return listed(ROUNDING, name) if is_near else ""


def run(binary: str, case: Case, work: Path) -> tuple[str, str]:
    """Returns the verdict and its reason. Any error but a refusal counts as a wrong result."""
    if case.skipped:
        return case.skipped, ""
    stem = work / case.name.replace("/", "-")
    graph, inputs, outputs = (Path(f"{stem}.{end}") for end in ("pb", "in.npz", "out.npz"))
    graph.write_bytes(case.graph)
    fetches = [f"call:{n}" for n in range(len(case.checks))]
    command = [binary, "run", str(graph), "--threads=1", f"--fetch={','.join(fetches)}", f"--outputs={outputs}"]
    if case.inputs:
        stored = [array.view("uint16") if array.dtype == BFLOAT16 else array for array in case.inputs]
        np.savez(inputs, allow_pickle=False, **{f"x{n}": array for n, array in enumerate(stored)})
        command.append(f"--inputs={inputs}")
    done = subprocess.run([*command, "--timeout=2m"], capture_output=True, text=True)
    if done.returncode:
        return REFUSED if "UNIMPLEMENTED: cannot run" in done.stderr else WRONG, " ".join(done.stderr.split())
    if case.is_parallel:
        return PARALLEL, ""
    with np.load(outputs) as results:
        pairs = [(results[fetch], check) for fetch, check in zip(fetches, case.checks, strict=True)]
    faults = list(filter(None, (mismatch(*pair) for pair in pairs)))
    if not faults:
        return PASSED, ""
    actual, expected = pairs[0][0], pairs[0][1].expected
    is_comparable = len(pairs) == 1 and "differ" in faults[0] and expected.dtype.kind not in "biu"
    reason = known_reason(case.name, actual, expected) if is_comparable else ""
    return (INEXACT, f"{reason}: {faults[0]}") if reason else (WRONG, faults[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--bin", required=True)
    parser.add_argument("--only", default="", help="run the files whose paths match this")
    parser.add_argument("--work", type=Path, help="keep the graphs in this folder, and use them again")
    options = parser.parse_args()
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(os.cpu_count()) as pool:
        work = options.work or Path(temporary)
        work.mkdir(exist_ok=True)
        runs = {
            case.name: pool.submit(run, options.bin, case, work) for case in cases(options.checkout, options.only, work)
        }
        for name, future in runs.items():
            verdict, reason = future.result()
            counts[verdict] += 1
            if reason:
                print(f"{verdict}: {name}: {reason}", flush=True)
    share = counts[PASSED] / max(1, counts[PASSED] + counts[REFUSED] + counts[INEXACT] + counts[WRONG])
    for verdict in (PASSED, REFUSED, INEXACT, WRONG, NO_DTYPE, NO_CHECK, PARALLEL):
        print(f"{counts[verdict]:5} {verdict}")
    print(f"{share:.1%} of those that were run passed")
    sys.exit(counts[WRONG] > 0 or share < GOAL)


if __name__ == "__main__":
    main()
