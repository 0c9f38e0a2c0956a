"""Tokenisers that cut text by a rule, and look the pieces up in a vocabulary."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from softmax_lab.data.tokenizers.base import Tokenizer
from softmax_lab.errors import require

Rule = Literal["words", "whitespace", "characters"]

UNKNOWN = "<unk>"
END = "<eos>"
MAX_WORD_LENGTH = 10_000

_HAN = "\u3005\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_SPACES = re.compile(r"\s+")
# The DOS end-of-file mark, soft hyphens, zero-width spaces and marks of direction.
_INVISIBLE = re.compile("[\x1a\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


class WordTokenizer(Tokenizer):
    """Words or characters. Each line ends in `<eos>`, and what the vocabulary lacks is `<unk>`.

    Args:
        rule: How text is cut.
        words: The vocabulary, which holds `<unk>` and `<eos>`.
    """

    def __init__(self, rule: Rule, words: Sequence[str]) -> None:
        self.rule, self.words = rule, words
        self.end, self.unknown = words.index(END), words.index(UNKNOWN)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def look_up(self, tokens: Iterable[str]) -> Iterator[int]:
        """The id of each token, or that of `<unk>`."""
        return map(self._ids.get, tokens, itertools.repeat(self._ids[UNKNOWN]))

    def encode(self, text: str) -> Int[np.ndarray, " length"]:
        tokens = tokenize_prompt(text, self.rule)
        return np.fromiter(self.look_up(tokens), np.int32)

    def continuation(self, prompt: str, ids: ArrayLike) -> str:
        tokens = [self.words[index] for index in self._checked(ids)]
        return detokenize(prompt, tokens, self.rule)[len(prompt) :]

    def assets(self, counts: np.ndarray) -> dict[str, Any]:
        return {"vocabulary": {"words": list(self.words), "counts": counts.tolist()}}


def tokenize(pieces: Iterable[str], tokenizer: Rule, source: object) -> Iterator[list[str]]:
    """Turns lines, whole or in pieces, into runs of tokens. Where a line is cut changes nothing.

    Args:
        pieces: Text as `text.read_pieces` gives it.
        tokenizer: Which one.
        source: What to call the text in an error message.
    """
    pattern, pending, line = _pattern(tokenizer), "", 1
    for piece in pieces:
        # Standard corpora count invisible characters: WikiText-2 has U+FEFF in its vocabulary.
        visible = piece if tokenizer == "whitespace" else _INVISIBLE.sub("", piece)
        text = unicodedata.normalize("NFC", pending + visible)
        text = text if pending else text.lstrip()
        if piece.endswith("\n"):
            tokens, pending = pattern.findall(text.rstrip()), ""
        else:
            # The next piece may extend the last tokens, or join them into "<unk>" or "<eos>".
            last = collections.deque(pattern.finditer(text), maxlen=len(UNKNOWN))
            cut = last[0].start() if last else 0
            tokens, pending = pattern.findall(text, 0, cut), _SPACES.sub(" ", text[cut:])
        if len(text) > MAX_WORD_LENGTH:
            require(
                max(map(len, tokens + pattern.findall(pending)), default=0) <= MAX_WORD_LENGTH,
                f"{source}{f', line {line:,}' * (line > 1)}: a word is over {MAX_WORD_LENGTH:,} "
                "characters long. For text without spaces, set data.tokenizer=characters.",
            )
        if piece.endswith("\n"):
            line += 1
            if tokens or tokenizer != "words":
                tokens.append(END)
        yield _canonical(tokens, tokenizer)
    if pending:
        yield _canonical([*pattern.findall(pending.rstrip()), END], tokenizer)


def tokenize_prompt(prompt: str, tokenizer: Rule, source: str = "The prompt") -> list[str]:
    """The tokens of a text whose last line is still open, and so gets no `<eos>`."""
    *lines, last = re.split("\r\n|\r|\n", prompt)
    closed = tokenize((f"{line}\n" for line in lines), tokenizer, source)
    opened = list(itertools.chain(*tokenize([last], tokenizer, source)))[:-1]
    if tokenizer == "characters" and opened and last[-1].isspace():
        opened.append(" ")
    return [*itertools.chain(*closed), *opened]


def detokenize(prompt: str, tokens: Iterable[str], tokenizer: Rule) -> str:
    """The prompt as it is, then the tokens as readable text with a line break for each `<eos>`."""
    separator = "" if tokenizer == "characters" else " "
    # The prompt's last character decides whether a space follows it.
    text = separator.join([prompt[-1:] or "\n", *("\n" if t == END else t for t in tokens)])
    text = re.sub(r"(?<=\s) |(?<!^) (?=\n)", "", text)
    if tokenizer == "words":
        wide = f"[{_HAN}\u3001-\u303f\uff01-\uff65]"
        text = re.sub(rf"(?<!^) (?=[.,;:!?)\]]|{wide})|(?<=[(\[$]|{wide}) ", "", text)
        text = re.sub(r"(?<=\w) (['’-]) (?=\w)", r"\1", text)
    return prompt + text[1:]


def _canonical(tokens: list[str], tokenizer: Rule) -> list[str]:
    if tokenizer == "words":
        return list(map(str.lower, tokens))
    if tokenizer == "characters":
        return [" " if token.isspace() else token for token in tokens]
    return tokens


@functools.cache
def _pattern(tokenizer: Rule) -> re.Pattern[str]:
    special = f"{UNKNOWN}|{END}"
    if tokenizer == "whitespace":
        return re.compile(r"\S+")
    if tokenizer == "characters":
        return re.compile(rf"{special}|\S|\s+")
    letter, mark = rf"[^\W_{_HAN}]", mark_pattern()
    return re.compile(rf"{letter}+(?:{mark}{letter}*)*|(?i:{special})|\S{mark}*")


@functools.cache
def mark_pattern() -> str:
    """Matches a combining mark, as in Hindi or Thai, or a joiner, as in Persian. `\\w` does not."""
    # `re` searches a class beyond U+FFFF item by item, hence the guard.
    rare = _marks(0x10000, 0x20000) + _marks(0xE0100, 0xE01F0)
    return rf"(?:[{_marks(0, 0x10000)}\u200c\u200d]|(?![\0-\uffff])[{rare}])"


def _marks(start: int, stop: int) -> str:
    return "".join(c for c in map(chr, range(start, stop)) if unicodedata.category(c)[0] == "M")
