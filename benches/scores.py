"""Scores two trained models at each precision.

    python scores.py --bin path/to/tensorcast CASES/minilm

The digits are the held-out ones of examples/digits. MiniLM looks for each question's answer among all the answers below, which are
model-written. Its rank correlation is Spearman's, of all those similarities with float32's. It needs the packages in
requirements-transformers.txt.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

Arrays = dict[str, np.ndarray]
DIGITS = Path(__file__).parent.parent / "examples" / "digits"
PAIRS = [
    ("Why was the boat late?", "Fog over the bay held the ferry back for an hour."),
    ("When does the boat leave?", "The first ferry sails at six each morning."),
    ("How much is a crossing?", "A single ticket on the ferry costs nine euros."),
    ("Why was the train late?", "A broken signal stopped all rail traffic near the city."),
    ("Can I bring my bicycle on the train?", "Each carriage has room for four bikes."),
    ("How long should pasta cook?", "Boil spaghetti for about nine minutes."),
    ("How hot should the oven be for bread?", "Bake the loaf at 230 degrees."),
    ("Why did my bread not rise?", "Old yeast leaves a dough flat and dense."),
    ("How do I keep herbs fresh?", "Stand basil and parsley in a glass of water."),
    ("When should I plant tulips?", "Flower bulbs go into the ground in autumn."),
    ("Why are my tomato leaves yellow?", "Too much watering turns a plant's foliage pale."),
    ("How do I get rid of slugs?", "Copper tape keeps snails away from lettuce."),
    ("I forgot my password.", "Use the reset link to get back into your account."),
    ("My laptop will not start.", "Hold the power button with the charger plugged in."),
    ("The wireless network keeps dropping.", "Move the router away from walls and restart it."),
    ("How do I free disk space?", "Delete old downloads and empty the trash."),
    ("What causes the tides?", "The moon's gravity pulls on the oceans."),
    ("Why is the sky blue?", "Air scatters short wavelengths of sunlight the most."),
    ("Why do we have seasons?", "The earth's axis is tilted against its orbit."),
    ("What makes thunder?", "Lightning heats the air so fast that it bangs."),
    ("How often should I walk the dog?", "Most puppies need to go outside several times a day."),
    ("Why does my cat scratch the sofa?", "Felines sharpen their claws and mark furniture."),
    ("What should I feed a rabbit?", "Hay should make up most of a bunny's diet."),
    ("How do I clean an aquarium?", "Change a quarter of the fish tank's water each week."),
]


def run(binary: Path, model: Path, inputs: Arrays, precision: str) -> Arrays:
    with tempfile.TemporaryDirectory() as scratch:
        given, made = Path(scratch, "in.npz"), Path(scratch, "out.npz")
        np.savez(given, allow_pickle=False, **inputs)
        flags = ["--inputs", str(given), "--outputs", str(made), "--precision", precision]
        subprocess.run([binary.resolve(), "run", model, *flags], check=True)
        return dict(np.load(made))


def similarities(binary: Path, case: Path, precision: str) -> np.ndarray:
    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([pair[side] for side in (0, 1) for pair in PAIRS])
    ids, mask = np.array([[it.ids, it.attention_mask] for it in encoded], np.int32).swapaxes(0, 1)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    vectors = run(binary, case / "model", inputs, precision)["sentence_embedding"]
    questions, answers = np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 2)
    return np.asarray(questions @ answers.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, required=True)
    parser.add_argument("minilm", type=Path)
    options, held_out = parser.parse_args(), np.load(DIGITS / "held_out.npz")
    tables = {it: similarities(options.bin, options.minilm, it) for it in ["f32", "bf16", "int8"]}
    for precision, table in tables.items():
        digits = run(options.bin, DIGITS / "model", {"pixels": held_out["pixels"]}, precision)["digit"]
        found = (table.argmax(1) == np.arange(len(PAIRS))).sum()
        correlation = np.asarray(np.corrcoef([it.ravel().argsort().argsort() for it in (table, tables["f32"])]))[0, 1]
        print(
            f"{precision}: {(digits == held_out['label']).sum()} of {len(digits)} digits, "
            f"{found} of {len(PAIRS)} answers first, rank correlation {correlation:.5f}"
        )


if __name__ == "__main__":
    main()
