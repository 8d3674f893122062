"""Times each tokenizer of text/table.py against tensorflow-text, and on strings that grow.

    python tokenizer_speed.py --bin path/to/tensorcast [--seconds 0.2] [NAME ...]

Both runtimes run the same SavedModel on one thread. The first columns are TensorFlow's median time over
tensorcast's, so more than 1 is faster. The last is the most that tensorcast's time for each byte grows when
a string gets 8 times as long, over prose and the adversarial strings: 1 is linear, and 8 is quadratic.

It needs the packages in requirements-addons.txt, and downloads vocabularies from Hugging Face.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# In place of this folder, where this file would hide the package `tokenizers` from KerasHub.
sys.path[0] = str(Path(__file__).parent / "text")

import numpy as np
import strings
from table import QUADRATIC, TOKENIZERS, Tokenize, export, flattened, tf

SHORT_BYTES, GROWTH = 8 << 10, 8


def signature(tokenize: Tokenize) -> Any:
    return tf.function(lambda x: flattened(tokenize(x)), [tf.TensorSpec([None], tf.string, "x")], autograph=False)


def our_time(binary: str, folder: Path, texts: list[bytes], seconds: float) -> float:
    np.savez(folder / "in.npz", x=np.array(texts))
    command = [binary, "bench", str(folder / "model"), "--inputs", str(folder / "in.npz"), "--threads", "1", "--json"]
    while True:
        done = subprocess.run([*command, "--seconds", str(seconds)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        figures = json.loads(done.stdout)
        if figures["calls"] >= 2:
            return figures["p50_us"] / 1e6
        seconds *= 4


def their_time(function: Any, texts: list[bytes], seconds: float) -> float:
    x, times = tf.constant(texts), list[float]()
    function(x=x)
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        function(x=x)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def row(name: str, binary: str, seconds: float) -> str:
    rng = random.Random(0)
    document = strings.prose(15_000, rng)
    loads = [[strings.prose(20, rng)], [strings.prose(20, rng) for _ in range(256)], [document]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        function = export(name, folder / "model", signature)
        ratios = [their_time(function, texts, seconds) / our_time(binary, folder, texts, seconds) for texts in loads]

        def growth(unit: bytes) -> float:
            text = unit * (GROWTH * SHORT_BYTES // len(unit) + 1)
            sizes = (SHORT_BYTES, GROWTH * SHORT_BYTES)
            short, long = (our_time(binary, folder, [text[:size]], seconds / 8) for size in sizes)
            # Other work on the machine can only make a call slower, so a high figure is measured again.
            for _ in range(3):
                if long / short / GROWTH > 1.5:
                    long = min(long, our_time(binary, folder, [text[: sizes[1]]], seconds))
            return long / short / GROWTH

        units = {"prose": document} | ({} if name in QUADRATIC else strings.ADVERSARIAL)
        worst, kind = max((growth(unit), kind) for kind, unit in units.items())
    return f"| {name} | {' | '.join(f'{ratio:.1f}' for ratio in ratios)} | {worst:.1f} ({kind}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bin", required=True)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each comparison")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(TOKENIZERS)}")
    args = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print("| Tokenizer | One sentence | 256 sentences | 100 kB of prose | Growth |\n| --- | --- | --- | --- | --- |")
    for name in args.names or TOKENIZERS:
        print(row(name, args.bin, args.seconds), flush=True)


if __name__ == "__main__":
    main()
