"""Generated strings for tokenizers: ordinary ones, and ones that are hard to get right or fast."""

import random
import unicodedata
from collections.abc import Callable

from table import MULTILINGUAL, UNCASED, lines

ENGLISH = [word for word in lines(UNCASED)[1996:] if word.isalpha()]
FOREIGN = [piece.removeprefix("##") for piece in lines(MULTILINGUAL)[100:]]
POINTS = [chr(point) for point in range(0x20000) if not 0xD800 <= point < 0xE000]
MARKS = [symbol for symbol in POINTS if unicodedata.category(symbol) in ("Mn", "Mc")]
DECOMPOSING = [symbol for symbol in POINTS if unicodedata.decomposition(symbol) or symbol != symbol.casefold()]
CONTROLS = [symbol for symbol in POINTS if unicodedata.category(symbol) in ("Cc", "Cf", "Zs", "Zl", "Zp")]
EMOJI = ["😀", "👩\u200d👩\u200d👧", "👍🏽", "🇸🇪", "❤\ufe0f", "1\ufe0f\u20e3", "🫨", ":-)", "™"]
SPECIAL = "## # ### [UNK] [CLS] [unused5] <|endoftext|> <s> </s> <unk> ▁ ६ 's n't 'll ... … U.S. ! ? 。 » :( XD ) \" 3.14 the of".split()
# Stray, cut short, too long, a surrogate, and beyond Unicode.
MALFORMED = [bytes.fromhex(it) for it in "80 bf ff c3 e282 f09f98 c080 e08080 f0808080 eda080 edbfbf f4908080".split()]


def english(rng: random.Random) -> str:
    """Common words are drawn more often, as they are in prose."""
    return ENGLISH[int(len(ENGLISH) ** rng.random()) - 1]


def marked(rng: random.Random) -> str:
    base = rng.choice([rng.choice("aeouAEsαι"), rng.choice(DECOMPOSING), ""])
    return base + "".join(rng.choices(MARKS[: rng.choice([10, 112, len(MARKS)])], k=rng.randint(1, 4)))


def hangul(rng: random.Random) -> str:
    starts = [0x1100, 0x1161, 0x11A7, 0xAC00, 0xAC1C, 0x3131, 0x314F, 0x300]
    return "".join(chr(rng.choice(starts) + rng.choice([0, 0, 1, 18, 27])) for _ in range(rng.randint(1, 5)))


PARTS: list[Callable[[random.Random], str | bytes]] = [
    english,
    english,
    lambda rng: rng.choice([str.title, str.upper])(english(rng)),
    lambda rng: rng.choice(FOREIGN),
    lambda rng: rng.choice(FOREIGN),
    marked,
    hangul,
    lambda rng: rng.choice(DECOMPOSING),
    lambda rng: unicodedata.normalize("NFKD", rng.choice(DECOMPOSING)),
    lambda rng: rng.choice(CONTROLS),
    lambda rng: rng.choice(EMOJI),
    lambda rng: rng.choice(SPECIAL),
    lambda rng: chr(rng.randrange(128)),
    lambda rng: rng.choice(POINTS),
    lambda rng: chr(rng.randrange(0x20000, rng.choice([0x34000, 0x110000]))),
    lambda rng: rng.choice(MALFORMED),
    lambda rng: rng.randbytes(rng.randint(1, 3)),
]


def mixed(rng: random.Random, parts: int) -> bytes:
    """Each string has only some kinds of part, so that those of one kind also meet each other."""
    kinds, gaps = rng.sample(PARTS, rng.randint(1, 6)), rng.choice([[""], [" "], ["", " ", " ", "  ", "\n", ", "]])
    drawn = [part for _ in range(parts) for part in (rng.choice(kinds)(rng), rng.choice(gaps))]
    return b"".join(part.encode() if isinstance(part, str) else part for part in drawn[: rng.choice([-1, None])])


def hard(count: int, seed: int, has_long: bool) -> list[bytes]:
    """One string in fifty is empty, and one in five hundred has some 20 kB."""
    rng = random.Random(seed)
    sizes = [4000 if has_long and at % 500 == 99 else rng.choice([1, 2, 3, 5, 10, 25]) for at in range(count)]
    return [b"" if at % 50 == 0 else mixed(rng, size) for at, size in enumerate(sizes)]


def prose(words: int, rng: random.Random) -> bytes:
    """English with some punctuation, and one foreign word in twenty."""
    drawn = (rng.choice(FOREIGN) if rng.random() < 0.05 else english(rng) for _ in range(words))
    return " ".join(word + rng.choice([""] * 9 + [","]) for word in drawn).capitalize().encode() + b"."


# Each is repeated to any length.
ADVERSARIAL = {
    "one word": b"a",
    "spaces": b" ",
    "punctuation": b"!#",
    "long words": b"un" * 49 + b"\xf0\x9f\xab\xa8 ",
    "marks": "\u0301\u0323\u0334".encode(),
    "expanding": "\ufdfa".encode(),
    "malformed": b"\xe2\x82\xff",
}
