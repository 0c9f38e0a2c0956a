"""The description of a batch's softmax, which every schedule takes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused.mixture import Divergences
from softmax_lab.heads.fused.sums import ExtraSums, Sums
from softmax_lab.heads.kernels import routing
from softmax_lab.heads.kernels.blocks import LogitBlock, TableLayout
from softmax_lab.heads.kernels.precision import precise

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """One softmax for each token of a batch.

    Attributes:
        blocks: The logits, block after block.
        targets: Word ids, counted through the blocks. A token with a negative target is skipped.
        listed: `[tokens, k]`, further words whose log-probabilities are wanted.
        row_ids: An id for each row of a single block. A token's softmax leaves out the other rows
            that have its target's id.
        teacher: The other side of a divergence, beside a single block. It shares that block's
            temperature, and gets no gradient.
        beta: The teacher's share of the mixture, if the divergence is Jensen and Shannon's.
        normalizers: The first pass's sums, during the second pass that the mixture needs.
        first: The id of the first row, which is not 0 where a mesh splits the table.
        stop: Words from this id on are padding.
        axes: The mesh axes that split the table.
        share: About what share of the tokens have a target, to size the tiles.
        wanted: What to compute beyond the target's probability and log Z.
        max_memory: The bytes of temporaries that a schedule may take.
        on_cpu: Whether the products are laid out for a CPU. The schedule sets it.
    """

    blocks: Sequence[LogitBlock]
    targets: Any
    listed: Any = None
    row_ids: Any = None
    teacher: LogitBlock | None = None
    beta: Any = None
    normalizers: Sums | None = None
    first: Any = None
    stop: Any = None
    axes: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    share: float = dataclasses.field(default=1.0, metadata=_STATIC)
    wanted: ExtraSums = dataclasses.field(default_factory=ExtraSums, metadata=_STATIC)
    max_memory: int | None = dataclasses.field(default=None, metadata=_STATIC)
    on_cpu: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def tokens(self) -> Any:
        """The number of tokens, which is symbolic in some exported programs."""
        return self.targets.shape[0]

    @property
    def sizes(self) -> list[int]:
        """The number of rows to read in each block. A teacher may have less padding."""
        return [min(block.rows, (self.teacher or block).rows) for block in self.blocks]

    def replace(self, **fields: Any) -> "Softmax":
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)

    def map_tokens(self, function: Callable[[Any, int], Any]) -> "Softmax":
        """Applies `function(values, fill)` to all that has one entry a token."""

        def features(block: LogitBlock) -> LogitBlock:
            return block._replace(features=function(block.features, 0))

        return self.replace(
            blocks=[features(block) for block in self.blocks],
            targets=function(self.targets, -1),
            listed=None if self.listed is None else function(self.listed, -1),
            teacher=self.teacher and features(self.teacher),
            normalizers=jax.tree.map(lambda values: function(values, 0), self.normalizers),
        )

    def take(self, items: Array | Chunk | None) -> "Softmax":
        """The softmax of these tokens alone, or of all. An item past the last token is masked."""
        if items is None:
            return self
        if isinstance(items, Chunk):
            return self.map_tokens(lambda values, _: items.take(values))
        return self.map_tokens(lambda values, fill: routing.take(values, items, fill=fill))

    def aligned(self) -> "Softmax":
        """The same softmax, padded to the multiples of 8 that a GPU's products need.

        XLA would otherwise pad and copy their operands and results for each tile.
        """
        extra = 0 if self.sizes[-1] % 8 == 0 else -self.sizes[-1] % 256

        def padded(block: LogitBlock, rows: int) -> LogitBlock:
            by_row, by_column = (0, rows), (0, -block.width % 8)
            axes = [by_row, by_column] if block.layout is TableLayout.VD else [by_column, by_row]
            bias, offset = jax.tree.map(lambda x: jnp.pad(x, by_row), (block.bias, block.offset))
            features = jnp.pad(block.features, [(0, 0), by_column])
            table = jnp.pad(block.table, axes)
            return block._replace(features=features, table=table, bias=bias, offset=offset)

        *first, last = self.blocks
        return self.replace(
            blocks=[*(padded(block, 0) for block in first), padded(last, extra)],
            teacher=self.teacher and padded(self.teacher, extra),
            row_ids=jax.tree.map(lambda ids: jnp.pad(ids, (0, extra)), self.row_ids),
            stop=sum(self.sizes) if extra and self.stop is None else self.stop,
        )

    def no_sums(self) -> Any:
        """Each token's sums before the first word."""
        dtype, wanted = precise(self.blocks[0].features), self.wanted
        zeros = jnp.zeros_like(self.targets, dtype)
        if self.normalizers is not None:
            return Divergences(zeros, zeros)
        needs = {
            ("total", "weighted_logits"): wanted.entropy_and_argmax,
            ("possible", "logits"): wanted.mean_log_prob,
            ("teacher_peak", "teacher_total"): self.teacher is not None,
            ("gaps",): wanted.kl and not wanted.reverse,
            ("total", "reverse_gaps"): wanted.reverse,
        }
        fields = {name: zeros for names, needed in needs.items() if needed for name in names}
        listed = None if self.listed is None else jnp.zeros_like(self.listed, dtype)
        argmax = self.targets if wanted.entropy_and_argmax else None
        return Sums(zeros, zeros, zeros, listed, argmax, **fields).of_no_words()

    def completed(self, sums: Sums, sum_words: Callable[["Softmax"], Any]) -> Sums:
        """The sums over all words, from one pass on this device. `sum_words` makes another."""
        sums = sums.across_devices(self.axes) if self.axes else sums
        if self.beta is None:
            return sums
        mixture = sum_words(self.replace(normalizers=sums))
        return sums._replace(mixture=mixture.across_devices(self.axes) if self.axes else mixture)
