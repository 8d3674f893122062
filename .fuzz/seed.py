"""Fills corpus/ from the tests' fixtures. It needs only the standard library."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "tests" / "fixtures"
# In the order of fuzz_targets/graph.rs.
MODELS = [FIXTURES / "models" / name for name in ("classic", "learner", "sharded", "split", "toolbox")]


def fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """The tag, contents and encoding of each field, for as long as they are length-delimited."""
    start = 0
    while start < len(message) and message[start] & 7 == 2:
        end = next(at for at in range(start + 1, len(message)) if message[at] < 128) + 1
        size = sum((byte & 127) << 7 * n for n, byte in enumerate(message[start + 1 : end]))
        yield message[start] >> 3, message[end : end + size], message[start : end + size]
        start = end + size


def cases(family: bytes) -> Iterator[bytes]:
    """Each case of a family as a graph of its own, so that a mutation lands near the op."""
    graphs: dict[bytes, bytes] = defaultdict(bytes)
    library = b"".join(whole for tag, _, whole in fields(family) if tag == 2)
    for tag, node, whole in fields(family):
        if tag == 1 and b"/want" not in (name := next(fields(node))[1]):
            graphs[name.split(b"/")[0]] += whole
    for graph in graphs.values():
        yield graph + library * bool(re.search(b"then_branch|branches|body|Call", graph))


def graph() -> Iterator[bytes]:
    for choice, model in enumerate(MODELS):
        yield bytes([choice]) + (model / "saved_model.pb").read_bytes()
    for file in FIXTURES.glob("models/*.pb"):
        yield b"\xff" + file.read_bytes()
    for file in FIXTURES.glob("ops/*.pb"):
        yield from (b"\xff" + case for case in cases(file.read_bytes()))


def bundle() -> Iterator[bytes]:
    for model in MODELS:
        data = max((file.read_bytes() for file in model.glob("variables/*.data-*")), key=len)
        yield len(data).to_bytes(2, "little") + data + (model / "variables/variables.index").read_bytes()


def chunked() -> Iterator[bytes]:
    for file in FIXTURES.glob("models/chunked*/saved_model.cpb"):
        yield file.read_bytes()


def device_name() -> Iterator[bytes]:
    texts = (FIXTURES / "devices/device_names.json").read_bytes().split(b'"')[1::2]
    return map(b"\n".join, pairwise(text for text in texts if b":" in text))


def forest() -> Iterator[bytes]:
    assets = FIXTURES / "models/forests/assets"
    for header in assets.glob("*.header.pb"):
        name = header.name.split(".")[0]
        parts = ["header.pb", "data_spec.pb", "*_header.pb", "nodes-*"]
        files = [file.read_bytes() for part in parts for file in sorted(assets.glob(f"{name}.{part}"))]
        yield b"".join(len(file).to_bytes(2, "little") + file for file in files)


def image() -> Iterator[bytes]:
    """The files among the constants of the cases, each after a few choices of how to decode it."""
    for family in ("codecs", "jpeg_decoding", "jpeg_damage", "webp"):
        for _, node, _ in fields((FIXTURES / f"ops/{family}.pb").read_bytes()):
            # A scalar of strings has its dtype, an empty shape, and then its value.
            for _, file, _ in fields(node.partition(b"\x08\x07\x12\x00")[2]):
                yield from (choices + file for choices in (bytes(5), b"\x01\0\0\0\0", b"\x02\1\2\3\4"))


def npy() -> Iterator[bytes]:
    yield from (file.read_bytes() for file in FIXTURES.glob("npy/*"))
    with zipfile.ZipFile(FIXTURES / "npy/stored.npz") as archive:
        yield from map(archive.read, archive.namelist())


def sentencepiece() -> Iterator[bytes]:
    """The models in the cases' attributes, and the fast forms among their constants of bytes."""
    text, models = " The ﬁne  cat<x> 中e\u0301 ".encode(), set()
    for _, node, _ in fields((FIXTURES / "ops/sentencepiece.pb").read_bytes()):
        for attribute in (contents for tag, contents, _ in fields(node) if tag == 5):
            (_, name, _), (_, value, _) = fields(attribute)
            for _, contents, _ in fields(value):
                if name == b"model":
                    models.add(contents)
                elif contents.startswith(b"\x08\x04"):
                    models.update(flat for tag, flat, _ in fields(contents[2:]) if tag == 4)
    return (bytes([len(text)]) + text + model for model in sorted(models))


def request() -> Iterator[bytes]:
    """A request for each path of fuzz_targets/request.rs, then a path and a tensor."""

    def field(tag: int, *parts: bytes) -> bytes:
        return bytes([tag << 3 | 2, sum(map(len, parts))]) + b"".join(parts)

    def spec(signature: bytes) -> bytes:
        return field(1, field(1, b"shop"), field(3, signature))

    yield b'\0{"instances": ["pear", {"b64": "cGx1bQ=="}]}'
    yield b'\0{"signature_name": "invert", "inputs": {"x": [[NaN], [-1.5e3]]}}'
    yield b'\0{"signature_name": "tokens", "instances": [{"ids": [1, 2], "mask": [1, 0]}]}'
    yield b'\1{"signature_name": "classify", "context": {"a": [1, true]}, "examples": [{"weight": 0.5}]}'
    yield b'\2{"signature_name": "regress", "examples": [{"weight": [2.0], "b": "c"}]}'
    shape = field(2, field(2, b"\x08\x01"))
    floats, strings = b"\x08\x01" + shape + field(4, b"\0\0\0@"), b"\x08\x07" + shape + field(8, b"pear")
    yield b"\3" + spec(b"invert") + field(2, field(1, b"x"), field(2, floats)) + field(3, b"y")
    yield b"\3" + spec(b"") + field(2, field(1, b"good"), field(2, strings))
    example = field(1, field(1, field(1, b"weight"), field(2, field(2, field(1, b"\0\0\0@")))))
    examples = field(2, field(2, field(1, example), field(2, b"")))
    yield from (b"\4" + spec(b"classify") + examples, b"\5" + spec(b"regress") + examples)
    yield b"\6" + field(1, spec(b"regress"), field(2, b"tensorflow/serving/regress")) + examples
    yield from (bytes([choice]) + spec(b"") + field(2, b"signature_def") for choice in (7, 8))
    yield from (b"\x09" + field(1, b"shop"), b"\x0ashop/versions/1:predict", b"\x0b" + floats, b"\x0b" + strings)


def stablehlo() -> Iterator[bytes]:
    """The reader's fixtures, and the module of each call in the JAX exports."""
    yield from (file.read_bytes() for file in FIXTURES.glob("stablehlo/*.bc"))
    for file in FIXTURES.glob("models/jax*/saved_model.pb"):
        for after_name in file.read_bytes().split(b"\x0a\x06module")[1:]:
            if b"ML\xefR" in after_name[:12]:
                _, attribute, _ = next(fields(after_name))
                yield next(fields(attribute))[1]


def text_proto() -> Iterator[bytes]:
    text = (FIXTURES / "models/text/saved_model.pbtxt").read_bytes()
    yield text
    yield from re.findall(rb"(?ms)^    node \{.*?^    \}", text)


def wordpiece() -> Iterator[bytes]:
    """The small models among the constants of the cases, each for every op."""
    text = "Hello, unaffable abab ## ##a naïve it's a b a ß İ 😀".encode()
    for family in ("text_normalizers", "text_wordpieces"):
        for _, node, _ in fields((FIXTURES / f"ops/{family}.pb").read_bytes()):
            # A vector of bytes has its dtype, and then its shape and its contents.
            _, found, tensor = node.partition(b"\x08\x04\x12")
            for tag, model, _ in fields(found[2:] + tensor):
                if tag == 4 and len(model) < 8192:
                    yield from (bytes([choice, len(text)]) + text + model for choice in range(5))


if __name__ == "__main__":
    models = bundle, chunked, forest, graph, sentencepiece, stablehlo, text_proto, wordpiece
    for target in (*models, device_name, image, npy, request):
        folder = HERE / "corpus" / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target()):
            (folder / f"seed{number}").write_bytes(seed)
