"""Compares each tokenizer of benches/text/table.py with tensorflow-text, on generated strings.

    python text_ops.py --bin path/to/tensorcast [--count 10000] [--seed 0] [NAME ...]

It needs the packages in benches/requirements-addons.txt, and downloads vocabularies from Hugging Face.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

# In place of this folder, where this file would hide the package `tokenizers` from KerasHub.
sys.path[0] = str(Path(__file__).parents[2] / "benches" / "text")

import numpy as np
import strings
from table import QUADRATIC, TOKENIZERS, export, flattened, tf


def joined(tokenize):
    """An .npz pads strings to the longest and drops their last zeros, so they travel joined."""

    @tf.function(input_signature=[tf.TensorSpec([], tf.string, "text"), tf.TensorSpec([None], tf.int32, "lengths")])
    def function(text, lengths):
        texts = tf.ensure_shape(tf.strings.substr(text, tf.cumsum(lengths, exclusive=True), lengths), [None])
        outputs = flattened(tokenize(texts))
        for name in [name for name, output in outputs.items() if output.dtype == tf.string]:
            outputs[f"{name}_lengths"] = tf.strings.length(outputs[name])
            outputs[name] = tf.strings.reduce_join(outputs[name]) + "."
        return outputs

    return function


def difference(binary, folder, oracle, texts):
    """Says how the results for these strings differ, if they do."""
    inputs = {"text": np.array(b"".join(texts) + b"."), "lengths": np.int32(list(map(len, texts)))}
    np.savez(folder / "in.npz", **inputs)
    command = [binary, "run", folder / "model", "--inputs", folder / "in.npz", "--outputs", folder / "out.npz"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return done.stderr.strip()
    wanted = oracle(text=tf.constant(inputs["text"].item()), lengths=tf.constant(inputs["lengths"]))
    with np.load(folder / "out.npz") as outputs:
        for name, want in sorted(wanted.items()):
            got, want = outputs[name], np.asarray(want.numpy())
            if got.dtype != want.dtype or not np.array_equal(got, want):
                return f"{name} is {got.tolist()!r:.400}, not {want.tolist()!r:.400}"
    return None


def check(name, binary, texts):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        oracle = export(name, folder / "model", joined)
        if not (fault := difference(binary, folder, oracle, texts)):
            return None
        texts = sorted(texts, key=len)
        while len(texts) > 1:
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            faults = ((half, difference(binary, folder, oracle, half)) for half in halves)
            if not (smaller := next((pair for pair in faults if pair[1]), None)):
                break
            texts, fault = smaller
        return f"for {[text.decode(errors='surrogateescape') for text in texts]!a:.600}, {fault}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bin", required=True)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(TOKENIZERS)}")
    args = parser.parse_args()
    names, failures = args.names or list(TOKENIZERS), 0
    texts = {has_long: strings.hard(args.count, args.seed, has_long) for has_long in (False, True)}
    for name in names:
        fault = check(name, args.bin, texts[name not in QUADRATIC])
        print(f"{name}: {fault or 'equal'}", flush=True)
        failures += bool(fault)
    print(f"{len(names) - failures} of {len(names)} tokenizers are equal on {args.count} strings")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
