"""Exports a T5 model that goes from strings to strings, with its tokenizer and its search inside."""

import argparse
import os
from pathlib import Path

os.environ.update(NO_GCE_CHECK="true", TF_USE_LEGACY_KERAS="1", TF_CPP_MIN_LOG_LEVEL="3")

import tensorflow as tf
import tensorflow_text
from huggingface_hub import hf_hub_download
from transformers import TFT5ForConditionalGeneration

# The search needs fixed lengths. A longer prompt is refused, and a longer reply is cut short.
PROMPT_TOKENS = 64
REPLY_TOKENS = 64


def export(name: str, folder: Path) -> None:
    model = TFT5ForConditionalGeneration.from_pretrained(name)
    vocabulary = Path(hf_hub_download(name, "spiece.model")).read_bytes()
    tokenizer = tensorflow_text.SentencepieceTokenizer(vocabulary, add_eos=True)

    def generate(prompt: tf.Tensor) -> dict[str, tf.Tensor]:
        tokens = tokenizer.tokenize(prompt)
        tf.debugging.assert_less_equal(
            tokens.row_lengths(), tf.constant(PROMPT_TOKENS, tf.int64), "the prompt is too long"
        )
        ids = tokens.to_tensor(shape=[None, PROMPT_TOKENS])
        mask = tf.sequence_mask(tokens.row_lengths(), PROMPT_TOKENS, tf.int32)
        reply = model.generate(ids, attention_mask=mask, max_new_tokens=REPLY_TOKENS)
        # The model's vocabulary is padded beyond the tokenizer's.
        return {"reply": tokenizer.detokenize(tf.where(reply < tokenizer.vocab_size(), reply, 0))}

    module = tf.Module()
    module.weights, module.tokenizer = list(model.weights), tokenizer
    tf.saved_model.save(module, folder, tf.function(generate, [tf.TensorSpec([None], tf.string, "prompt")]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the Hugging Face hub")
    arguments = parser.parse_args()
    export(arguments.model, arguments.folder)
