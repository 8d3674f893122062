"""The tokenizers that tests/differential/text_ops.py and benches/tokenizer_speed.py try.

Each entry builds a tokenizer with a real vocabulary, keeps what must be saved on `module`, and gives a
function from a vector of strings to any structure of tensors and ragged tensors.
"""

import io
import json
import os
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow")

import tensorflow as tf
import tensorflow_text as text
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceTrainer

Tokenize = Callable[[tf.Tensor], Any]
Build = Callable[[tf.Module], Tokenize]

UNCASED, MULTILINGUAL = "google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"

T5, XLM_ROBERTA = ("google-t5/t5-small", "spiece.model"), ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")


def lines(repository: str, file: str = "vocab.txt") -> list[str]:
    return Path(hf_hub_download(repository, file)).read_bytes().decode().split("\n")[:-1]


def table(module: tf.Module, repository: str) -> tf.lookup.StaticVocabularyTable:
    pieces = lines(repository)
    entries = tf.lookup.KeyValueTensorInitializer(pieces, tf.range(len(pieces), dtype=tf.int64))
    module.table = tf.lookup.StaticVocabularyTable(entries, num_oov_buckets=1)
    return module.table


def normalize(_: tf.Module) -> Tokenize:
    return lambda x: [text.normalize_utf8(x, form) for form in ("NFC", "NFD", "NFKC", "NFKD")]


def source_offsets(_: tf.Module) -> Tokenize:
    def of_form(x: tf.Tensor, form: str) -> tf.RaggedTensor:
        normalized, maps = text.normalize_utf8_with_offsets_map(x, form)
        return text.find_source_offsets(maps, tf.ragged.range(tf.cast(tf.strings.length(normalized), tf.int64) + 2))

    return lambda x: [of_form(x, form) for form in ("NFC", "NFD", "NFKC", "NFKD")]


def bert(repository: str, **options: Any) -> Build:
    return lambda module: text.BertTokenizer(table(module, repository), **options).tokenize_with_offsets


def bert_round_trip(module: tf.Module) -> Tokenize:
    tokenizer = text.BertTokenizer(table(module, UNCASED), lower_case=True)
    return lambda x: tokenizer.detokenize(tokenizer.tokenize(x).merge_dims(1, 2))


def bert_inputs(module: tf.Module) -> Tokenize:
    tokenizer = text.BertTokenizer(table(module, UNCASED), lower_case=True)

    def pack(x: tf.Tensor) -> Any:
        segments = [tokenizer.tokenize(part).merge_dims(1, 2) for part in (x, tf.strings.substr(x, 0, 40))]
        trimmers = text.RoundRobinTrimmer(45), text.WaterfallTrimmer(45)
        combined = [text.combine_segments(trimmer.trim(segments), 101, 102) for trimmer in trimmers]
        return tf.nest.map_structure(lambda part: text.pad_model_inputs(part, 48), combined)

    return pack


def wordpiece(module: tf.Module) -> Tokenize:
    options = {"token_out_type": tf.string, "split_unknown_characters": True, "max_chars_per_token": 6}
    tokenizer = text.WordpieceTokenizer(table(module, MULTILINGUAL), **options)
    return lambda x: tokenizer.tokenize_with_offsets(tf.strings.split(x))


def fast_wordpiece(_: tf.Module) -> Tokenize:
    tokenizer = text.FastWordpieceTokenizer(lines(MULTILINGUAL), support_detokenization=True)

    def round_trip(x: tf.Tensor) -> Any:
        ids, starts, ends = tokenizer.tokenize_with_offsets(x)
        return ids, starts, ends, tokenizer.detokenize(tf.cast(ids, tf.int32))

    return round_trip


def fast_wordpiece_by_word(_: tf.Module) -> Tokenize:
    tokenizer = text.FastWordpieceTokenizer(lines(UNCASED), token_out_type=tf.string, no_pretokenization=True)
    return lambda x: tokenizer.tokenize_with_offsets(tf.strings.split(x))


def fast_bert(_: tf.Module) -> Tokenize:
    return text.FastBertTokenizer(lines(UNCASED), lower_case_nfd_strip_accents=True).tokenize_with_offsets


def phrase(_: tf.Module) -> Tokenize:
    words = [word for word in lines(UNCASED)[999:6000] if not word.startswith("##")]
    pairs = [f"{first} {second}" for first in ("the", "of", "a", "of the") for second in words[950:2000]]
    tokenizer = text.PhraseTokenizer(["<UNK>", *dict.fromkeys(words + pairs), "'s"], split_end_punctuation=True)

    def round_trip(x: tf.Tensor) -> Any:
        ids = tokenizer.tokenize(x)
        return ids, tokenizer.detokenize(ids)

    return round_trip


def ngrams(_: tf.Module) -> Tokenize:
    return lambda x: text.ngrams(text.WhitespaceTokenizer().tokenize(x), 3, reduction_type=text.Reduction.STRING_JOIN)


def keras_wordpiece(module: tf.Module) -> Tokenize:
    import keras_hub

    module.layer = keras_hub.tokenizers.WordPieceTokenizer(lines(UNCASED), lowercase=True, strip_accents=True)
    return module.layer


def keras_bert_inputs(module: tf.Module) -> Tokenize:
    import keras_hub

    tokenizer = keras_hub.models.BertTokenizer(lines(UNCASED), lowercase=True)
    module.layer = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=48)
    return lambda x: module.layer((x, tf.strings.substr(x, 0, 40)))


def keras_byte_pair(module: tf.Module) -> Tokenize:
    import keras_hub

    vocabulary = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_bytes())
    module.layer = keras_hub.models.GPT2Tokenizer(vocabulary, lines("openai-community/gpt2", "merges.txt")[1:])
    return module.layer


@cache
def sentencepiece_model(source: tuple[str, str] | str) -> bytes:
    """Downloads a model, or trains one of a type on the words of a vocabulary, with byte fallback."""
    if isinstance(source, tuple):
        return Path(hf_hub_download(*source)).read_bytes()
    rng, words = random.Random(0), [word.removeprefix("##") for word in lines(MULTILINGUAL)[100:30_000]]
    SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=10)) for _ in range(6000)),
        model_writer=(model := io.BytesIO()),
        model_type=source,
        vocab_size=16_000,
        hard_vocab_limit=False,
        character_coverage=0.98,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        user_defined_symbols=["[CLS]", "<|endoftext|>", "##", "###", "™", "\n"],
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def sentencepiece(source: tuple[str, str] | str, **options: Any) -> Build:
    def build(module: tf.Module) -> Tokenize:
        module.tokenizer = tokenizer = text.SentencepieceTokenizer(sentencepiece_model(source), **options)

        def round_trip(x: tf.Tensor) -> Any:
            pieces, starts, ends = tokenizer.tokenize_with_offsets(x)
            return pieces, starts, ends, tokenizer.detokenize(pieces)

        return round_trip

    return build


def sentencepiece_n_best(module: tf.Module) -> Tokenize:
    module.tokenizer = text.SentencepieceTokenizer(sentencepiece_model(T5), nbest_size=5, return_nbest=True)
    return lambda x: module.tokenizer.tokenize(tf.strings.substr(x, 0, 200))


def fast_sentencepiece(source: tuple[str, str] | str) -> Build:
    def build(_: tf.Module) -> Tokenize:
        tokenizer = text.FastSentencepieceTokenizer(sentencepiece_model(source), add_eos=True)

        def round_trip(x: tf.Tensor) -> Any:
            ids = tokenizer.tokenize(x)
            return ids, tokenizer.detokenize(ids)

        return round_trip

    return build


def keras_sentencepiece(module: tf.Module) -> Tokenize:
    import keras_hub

    module.layer = keras_hub.models.XLMRobertaTokenizer(sentencepiece_model(XLM_ROBERTA))
    return module.layer


TOKENIZERS: dict[str, Build] = {
    "normalize": normalize,
    "source_offsets": source_offsets,
    "case_fold": lambda _: text.case_fold_utf8,
    "whitespace": lambda _: text.WhitespaceTokenizer().tokenize_with_offsets,
    "script": lambda _: text.UnicodeScriptTokenizer().tokenize_with_offsets,
    "script_with_spaces": lambda _: text.UnicodeScriptTokenizer(keep_whitespace=True).tokenize_with_offsets,
    "characters": lambda _: text.UnicodeCharTokenizer().tokenize_with_offsets,
    "bytes": lambda _: text.ByteSplitter().split_with_offsets,
    "regex": lambda _: lambda x: text.regex_split_with_offsets(x, r" ?\p{L}+|\p{N}{1,3}|[^\s\p{L}\p{N}]+", r"\S+"),
    "sentences": lambda _: text.StateBasedSentenceBreaker().break_sentences_with_offsets,
    "ngrams": ngrams,
    "wordpiece": wordpiece,
    "bert": bert(UNCASED, lower_case=True),
    "bert_cased": bert(MULTILINGUAL, normalization_form="NFKC", preserve_unused_token=True, keep_whitespace=True),
    "bert_round_trip": bert_round_trip,
    "bert_inputs": bert_inputs,
    "fast_normalizer": lambda _: text.FastBertNormalizer(lower_case_nfd_strip_accents=True).normalize_with_offsets,
    "fast_wordpiece": fast_wordpiece,
    "fast_wordpiece_by_word": fast_wordpiece_by_word,
    "fast_bert": fast_bert,
    "phrase": phrase,
    "sentencepiece_t5": sentencepiece(T5, add_eos=True),
    "sentencepiece_xlm_roberta": sentencepiece(XLM_ROBERTA, out_type=tf.string, add_bos=True, reverse=True),
    "sentencepiece_bpe": sentencepiece("bpe"),
    "sentencepiece_word": sentencepiece("word"),
    "sentencepiece_char": sentencepiece("char"),
    "sentencepiece_n_best": sentencepiece_n_best,
    "fast_sentencepiece_t5": fast_sentencepiece(T5),
    "fast_sentencepiece_xlm_roberta": fast_sentencepiece(XLM_ROBERTA),
    "fast_sentencepiece_bpe": fast_sentencepiece("bpe"),
    "keras_sentencepiece": keras_sentencepiece,
    "keras_wordpiece": keras_wordpiece,
    "keras_bert_inputs": keras_bert_inputs,
    "keras_byte_pair": keras_byte_pair,
}
# The graph of this one loops over a word's bytes once for each merge, so it gets no long strings.
QUADRATIC = {"keras_byte_pair"}


def export(name: str, folder: Path, wrap: Callable[[Tokenize], Any]) -> Any:
    """Saves the function that `wrap` makes of a tokenizer, and gives it as TensorFlow loads it again."""
    module = tf.Module()
    tf.saved_model.save(module, str(folder), wrap(TOKENIZERS[name](module)))
    model = tf.saved_model.load(str(folder))
    return lambda **inputs: model.signatures["serving_default"](**inputs)


def flattened(results: Any) -> dict[str, tf.Tensor]:
    return {f"out{at:02}": part for at, part in enumerate(tf.nest.flatten(results, expand_composites=True))}
