"""Byte-level byte-pair encoding, which has a spelling for any text.

Training starts from the 256 bytes, and keeps joining the commonest pair of neighbouring tokens
into a new token (Sennrich et al., 2016, https://arxiv.org/abs/1508.07909). As in GPT-2 (Radford et
al., 2019), the text is first cut into words, and no token crosses from one word to the next.

The result is a `tokenizer.json`. It is learnt here because the `tokenizers` library, which runs it,
has no trainer in version 1.0.
"""

import array
import collections
import functools
import heapq
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

from softmax_lab.data.tokenizers.subwords import END_OF_TEXT, SubwordTokenizer, added_token
from softmax_lab.data.tokenizers.words import mark_pattern
from softmax_lab.errors import require

MIN_SIZE, MAX_SIZE = 257, 1_000_000
MAX_COUNTED_WORDS = 2_000_000
"""When more distinct words than this have been met, the rarer half is forgotten."""
MAX_TRAINING_BYTES = 1 << 22
"""Merges are learnt from the commonest distinct words that fit in this many bytes."""

# GPT-2's words: a contraction, or a run of letters, of digits or of signs with the space before it.
# Combining marks and joiners count as letters, or Hindi and Thai words would fall apart.
_LETTERS = "\\p{L}\\p{M}\u200c\u200d"
_WORDS = rf"'(?:[stmd]|re|ve|ll)| ?[{_LETTERS}]+| ?\p{{N}}+| ?[^\s\p{{N}}{_LETTERS}]+|\s+(?!\S)|\s+"
_NONE = -1  # The token between two words, and at a place that was joined to its left neighbour.

Merge = tuple[bytes, bytes]


def plain_bytes() -> SubwordTokenizer:
    """The 256 bytes of UTF-8, and an end-of-text token."""
    return _tokenizer([])


def bpe(texts: Callable[[], Iterable[str]], *, vocab_size: int = 8192) -> SubwordTokenizer:
    """Byte-level BPE, learnt from the training split (Sennrich et al., 2016)."""
    require(
        MIN_SIZE <= vocab_size <= MAX_SIZE,
        f"bpe's vocab_size must be from {MIN_SIZE} to {MAX_SIZE:,}, not {vocab_size:,}: it counts "
        "the 256 bytes and the end-of-text token.",
    )
    merges = itertools.islice(learn_merges(count_words(texts())), vocab_size - MIN_SIZE)
    tokenizer = _tokenizer(list(merges))
    if len(tokenizer) < vocab_size:
        print(
            f"The training text has pairs for only {len(tokenizer):,} of bpe's {vocab_size:,} ids.",
            file=sys.stderr,
        )
    return tokenizer


def count_words(texts: Iterable[str]) -> dict[bytes, int]:
    """How often each of the commonest words occurs."""
    counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        for part in text.split(END_OF_TEXT):
            counts.update(_short_words().findall(part))
        if len(counts) > MAX_COUNTED_WORDS:
            counts = collections.Counter(dict(counts.most_common(MAX_COUNTED_WORDS // 2)))
    words, size = {}, 0
    for word, count in counts.most_common():
        if (size := size + len(spelling := word.encode())) > MAX_TRAINING_BYTES:
            break
        words[spelling] = count
    return words


@functools.cache
def _short_words() -> re.Pattern[str]:
    """`_WORDS` for Python's `re`, which lacks `\\p`, and cut to 64 characters."""
    mark = mark_pattern()
    return re.compile(
        rf"'(?:[stmd]|re|ve|ll)| ?(?:[^\W\d_]|{mark}){{1,64}}| ?\d{{1,64}}"
        rf"| ?(?:(?!{mark})[^\s\w]|_){{1,64}}|\s{{1,64}}(?!\S)|\s"
    )


def learn_merges(words: Mapping[bytes, int]) -> Iterator[Merge]:
    """Yields the commonest pair and joins it, until no pair is left. Ties go to older tokens.

    The words lie in one linked list, and each pair knows its places. So a merge costs only as much
    as its pair has places, and all the merges together take time linear in the words' bytes.
    """
    spellings = [bytes([byte]) for byte in range(256)]
    tokens, weights = array.array("i", [_NONE]), array.array("q", [0])
    for word, count in words.items():
        tokens.extend([*word, _NONE])
        weights.extend([count] * (len(word) + 1))
    before = array.array("i", range(-1, len(tokens) - 1))
    after = array.array("i", range(1, len(tokens) + 1))
    counts: dict[tuple[int, int], int] = collections.defaultdict(int)
    places: dict[tuple[int, int], array.array[int]]
    places = collections.defaultdict(functools.partial(array.array, "i"))
    new_pairs = set()

    def tally(place: int, sign: int) -> None:
        """Adds the pair that begins at a place to the counts, or takes it away."""
        pair = tokens[place], tokens[after[place]]
        if _NONE not in pair:
            counts[pair] += sign * weights[place]
            if sign > 0:
                places[pair].append(place)
                new_pairs.add(pair)

    for place in range(len(tokens) - 1):
        tally(place, +1)
    queue: list[tuple[int, tuple[int, int]]] = []
    while queue or new_pairs:
        while new_pairs:
            pair = new_pairs.pop()
            heapq.heappush(queue, (-counts[pair], pair))
        queued, pair = heapq.heappop(queue)
        if not counts[pair]:
            del counts[pair], places[pair]
            continue
        if -queued != counts[pair]:  # A queued pair's count only falls, so it is enough to requeue.
            new_pairs.add(pair)
            continue
        left, right = (spellings[token] for token in pair)
        yield left, right
        spellings.append(left + right)
        for place in sorted(places.pop(pair)):
            second = after[place]
            if (tokens[place], tokens[second]) == pair:
                for old in (before[place], place, second):
                    tally(old, -1)
                tokens[place], tokens[second] = len(spellings) - 1, _NONE
                after[place], before[after[second]] = after[second], place
                tally(before[place], +1)
                tally(place, +1)


def _tokenizer(merges: list[Merge]) -> SubwordTokenizer:
    """Ids 0 to 255 are the bytes, the merged tokens follow, and the last ends a text."""
    # GPT-2 writes a visible byte as its Latin-1 character, and the rest as U+0100 and onwards.
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    stand_ins = {byte: 0x100 + index for index, byte in enumerate(invisible)}

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(stand_ins)

    tokens = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
    ids = {word: i for i, word in enumerate(dict.fromkeys([*map(spell, tokens), END_OF_TEXT]))}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    words = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    document = {
        "version": "1.0",
        "added_tokens": [added_token(END_OF_TEXT, ids[END_OF_TEXT])],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": [f"{spell(left)} {spell(right)}" for left, right in merges],
        },
    }
    return SubwordTokenizer(document, source="The byte-level tokeniser")
