"""How large each schedule's tiles are, and about how many bytes of temporaries it takes."""

import math
from collections.abc import Sequence
from typing import Any

from softmax_lab.heads.fused import skipping
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.blocks import LogitBlock, TableLayout
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.tiling import Platform

TYPICAL_TOKENS = 8192
"""What to size the chunks for where the batch is symbolic."""
SKIPPED_TILES = 6
"""An accelerator cuts the batch into this many tiles at most, only to skip the masked ones."""
SMALL_TILES = 8
"""How many of a CPU's small tiles make a usual one. Over half as many take longer than it."""
BLOCK, PROCESSORS = 128, 132
"""Each of an H100's processors computes a square block of a product at a time."""


# Which schedule.


def suits_all_logits(softmax: Softmax) -> bool:
    """Whether the logits are tiny or no larger than the table, and within the budget."""
    if not isinstance(softmax.tokens, int) or softmax.axes:
        return False
    logits = softmax.tokens * sum(softmax.sizes)
    table = sum(block.table.size for block in softmax.blocks) if softmax.share == 1 else 0
    # The products, their gradient, and a copy of the products where masked tokens are skipped.
    needed = logits * (2 * _product_bytes(softmax) + _gradient_bytes(softmax))
    return logits <= max(tiling.CPU.whole_scores, table) and _fits(softmax, needed)


def suits_token_tiles(softmax: Softmax) -> bool:
    """Whether a float32 gradient of the table and one tile are within the budget."""
    if not isinstance(softmax.tokens, int) or softmax.axes:
        return False
    skip = pays_to_skip([softmax], softmax.tokens, tiling.ACCELERATOR)
    size, strip = tile_and_strip(softmax, softmax.tokens, tiling.ACCELERATOR, skip=skip)
    per_word = size * _gradient_bytes(softmax) + 2 * strip * _product_bytes(softmax)
    return _fits(softmax, sum(softmax.sizes) * per_word)


def _fits(softmax: Softmax, logit_bytes: int) -> bool:
    """Whether these bytes fit beside what a schedule needs that reads whole tables."""
    if softmax.max_memory is None:
        return True
    tables = sum(block.table.size * precise(block.features).itemsize for block in softmax.blocks)
    copies = sum(
        side.table.size * side.features.dtype.itemsize
        for side in _sides(softmax)
        if side.table.dtype != side.features.dtype or softmax.stop is not None or side.rows % 8
    )
    needed = logit_bytes + tables + copies + _batch_bytes(softmax, softmax.tokens)
    return needed <= softmax.max_memory


# Tokens.


def capacities(softmaxes: Sequence[Softmax], platform: Platform) -> list[tuple[Any, ...]]:
    """The rising numbers of live tokens to compile for, with one number for each softmax.

    The last holds every token. The others lie a little above a quarter and a half of the batch or,
    for tails, above the share that each expects.
    """
    tokens = softmaxes[0].tokens
    everything = (tokens,) * len(softmaxes)
    if not isinstance(tokens, int) or not pays_to_skip(softmaxes, tokens, platform):
        return [everything]
    factors = (1.2, 4) if any(softmax.share < 1 for softmax in softmaxes) else (9 / 32, 5 / 8)
    step = 64 if tokens >= 1024 else 1
    found = [
        tuple(min(tokens, step * (int(factor * x.share * tokens) // step + 1)) for x in softmaxes)
        for factor in factors
    ]
    return sorted({*found, everything})


def pays_to_skip(softmaxes: Sequence[Softmax], tokens: int, platform: Platform) -> bool:
    """Whether a pass has enough multiplications. A narrow logit counts for its traffic."""
    blocks = [block for softmax in softmaxes for block in softmax.blocks]
    work = tokens * sum(block.rows * max(block.width, 3 * platform.narrow) for block in blocks)
    # A tail is known to skip most tokens, where a batch may have no masked one.
    return work * (8 if softmaxes[-1].share < 1 else 1) >= platform.worth_skipping


def tile_and_strip(
    softmax: Softmax, tokens: int, platform: Platform, *, skip: bool
) -> tuple[int, int]:
    """The tokens in a tile of `token_tiles`, and in each of its strips."""
    words = sum(softmax.sizes)
    width = sum(block.table.size for block in softmax.blocks) // words
    scores = platform.tile_scores if softmax.share == 1 else platform.tile_scores // 4
    if platform.narrow <= width < platform.strip_width:
        scores //= 2  # Its float32 logits are held whole.
    # A tile or a strip of fewer tokens than these is bound by its traffic with the table.
    most = max(scores // words, min(platform.tile_tokens, 2 * width))
    strip = max(platform.chunk_scores // words, platform.strip_tokens)
    if width < platform.strip_width:
        strip = most  # XLA then writes g and sums the bias's gradient in one pass.
    if skip:  # A narrow table's kernels are short, so it takes fewer tiles.
        least = platform.tile_tokens * (2 if width < platform.narrow else 1)
        most = min(most, max(least, math.ceil(tokens / SKIPPED_TILES)))
    size = _evenly(tokens, most, 1)
    strips = max(1, round(size / strip))
    strip = math.ceil(size / strips)
    strip += -strip % 8 if size >= 64 else 0  # XLA would pad and copy the logits of any other.
    return strips * strip, strip


def cpu_tiles(softmax: Softmax, platform: Platform) -> list[skipping.Tiles]:
    """A CPU's tiles of tokens and, where it pays, small ones for the tokens that are left over."""
    tokens, size = softmax.tokens, platform.tile_tokens
    if not isinstance(tokens, int):
        return [skipping.tiles_of(softmax, size, skip=True)]
    if scores := _stored_scores(softmax, stored(softmax, platform)):
        size = min(size, platform.tile_scores // scores)
    if softmax.max_memory is not None and _has_narrow_table(softmax):
        size = tokens  # Several tiles would need a float32 copy of the table's gradient.
    elif softmax.share < 1:
        expected = int(softmax.share * tokens / 4) // 32 * 32
        size = min(size, tokens, max(platform.tile_tokens // SMALL_TILES, expected, 1))
    else:
        size = _evenly(tokens, size, 16)
    tiles = skipping.tiles_of(softmax, size, skip=True)
    if softmax.share < 1 or size < SMALL_TILES or not pays_to_skip([softmax], size, platform):
        return [tiles]
    return skipping.with_small_tiles(tiles, size // SMALL_TILES, SMALL_TILES // 2)


def stored(softmax: Softmax, platform: Platform) -> list[bool]:
    """For each block, whether a CPU stores a tile's products between the passes."""
    wide = [block.width >= platform.narrow for block in softmax.blocks]
    least = min(softmax.tokens, platform.tile_tokens // 2) if isinstance(softmax.tokens, int) else 1
    fits = least * _stored_scores(softmax, wide) <= platform.tile_scores
    return [is_wide and fits for is_wide in wide]


def _stored_scores(softmax: Softmax, is_stored: Sequence[bool]) -> int:
    rows = sum(size for size, own in zip(softmax.sizes, is_stored, strict=True) if own)
    return rows if softmax.teacher is None else 2 * rows


# Words.


def chunk_rows(softmax: Softmax, tokens: Any, platform: Platform) -> list[int]:
    """For each block, the words in a chunk that meets this many tokens."""
    tokens = tokens if isinstance(tokens, int) else TYPICAL_TOKENS

    def rows(size: int, block: LogitBlock) -> int:
        # A chunk's vectors are copied too, which matters where the tokens are few.
        most = min(platform.chunk_scores // tokens, platform.whole_scores // block.width)
        most = max(most, platform.fewest_rows)
        if size * max(tokens, block.width) <= platform.whole_scores:
            most = size
        if softmax.max_memory is not None:
            # A CPU holds a second copy of the products, and a third of the chunk's vectors.
            of_products, of_vectors = (1, 2) if platform.static_loops else (2, 3)
            per_logit = of_products * _product_bytes(softmax) + _gradient_bytes(softmax)
            per_row = tokens * per_logit + 4 * of_vectors * sum(x.width for x in _sides(softmax))
            # Below a quarter of what the batch needs anyway, a chunk saves little and is slow.
            needed = _batch_bytes(softmax, softmax.tokens)
            spare = max(softmax.max_memory - needed, needed // 4)
            most = min(most, max(spare // per_row, 1))
        if not platform.static_loops or not 2 * BLOCK <= most < size:
            return _evenly(size, most, 8)

        def work(rows: int) -> float:
            """Two products give a chunk's logits, and one its rows' gradient."""
            slowness = 1 + 2 / _busy(rows * tokens) + 1 / _busy(rows * block.width)
            return math.ceil(size / rows) * (rows + BLOCK) * slowness

        return min(range(BLOCK, most + 1, BLOCK), key=work)

    return list(map(rows, softmax.sizes, softmax.blocks))


def kept_rows(softmax: Softmax, number: int, platform: Platform) -> int:
    """The words in a chunk of `all_logits`. A divisor of the block spares a copy of its table."""
    size, rows = softmax.sizes[number], chunk_rows(softmax, softmax.tokens, platform)[number]
    is_whole = rows == size or size * softmax.tokens <= platform.whole_scores
    if is_whole or platform.static_loops or softmax.blocks[number].layout is TableLayout.DV:
        return size
    return min(range(rows // 2 + 1, 2 * rows), key=lambda n: (size % n != 0, abs(n - rows)))


def parts_of_sum(rows: int, tokens: Any, width: int) -> int:
    """Into how many parts to split the sum over the words in `gᵀ · W`, to keep a GPU busy."""
    if not isinstance(tokens, int):
        return 1
    divisors = [n for n in range(1, 17) if n == 1 or (rows % (8 * n) == 0 and rows >= 2**12 * n)]
    # To write a part and read it again takes as long as about 1,000 more rows.
    return min(divisors, key=lambda n: (rows + 1000 * (n - 1)) / _busy(n * tokens * width))


def _busy(results: int) -> float:
    """The share of a GPU that a product with this many results uses, in its waves of blocks."""
    waves = results / BLOCK**2 / PROCESSORS
    return waves / math.ceil(waves)


# Bytes.


def _sides(softmax: Softmax) -> list[LogitBlock]:
    return [*softmax.blocks, *([softmax.teacher] if softmax.teacher else [])]


def _has_narrow_table(softmax: Softmax) -> bool:
    return any(block.table.dtype != precise(block.features) for block in softmax.blocks)


def _product_bytes(softmax: Softmax) -> int:
    """For one logit: its product, and the teacher's."""
    return precise(softmax.blocks[0].features).itemsize * (1 if softmax.teacher is None else 2)


def _gradient_bytes(softmax: Softmax) -> int:
    return softmax.blocks[0].features.dtype.itemsize


def _batch_bytes(softmax: Softmax, tokens: Any) -> int:
    """The features, masked, and their gradient in float32."""
    tokens = tokens if isinstance(tokens, int) else TYPICAL_TOKENS
    copies = sum(side.width * side.features.dtype.itemsize for side in _sides(softmax))
    return tokens * (copies + sum(b.width * precise(b.features).itemsize for b in softmax.blocks))


def _evenly(total: int, most: int, multiple: int) -> int:
    """The size, about `most` at most, that covers `total` with the least left over."""
    size = math.ceil(total / math.ceil(total / most))
    return min(total, size + -size % multiple)
