"""The exact softmax: `p(w) = exp(z_w) / Z`, with `z_w = h·W_w + b_w` and `Z = Σ_w exp(z_w)`."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.base import Head, Hidden, Key, Params
from softmax_lab.heads.initializers import init_table, log_table
from softmax_lab.heads.kernels.blocks import LogitBlock, block_scorer, block_scores, centered
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.options import check_max_memory, check_soft_cap, check_z_loss
from softmax_lab.heads.prediction import split_table
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens
from softmax_lab.heads.vocabulary.counts import unigram


def full(
    counts: np.ndarray,
    dim: int,
    *,
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    max_memory: int | None = None,
) -> Head:
    """The exact softmax, fused with its linear layer."""
    require(0 <= label_smoothing < 1, f"label_smoothing must be in [0, 1), not {label_smoothing}.")
    fields: dict[str, Any] = {
        "vocab_size": len(counts),
        "dim": dim,
        "initial_bias": log_table(unigram(counts)),
        "soft_cap": check_soft_cap(soft_cap),
        "z_loss": check_z_loss(z_loss) or 0.0,
        "max_memory": check_max_memory(max_memory),
    }
    return Smoothed(smoothing=label_smoothing, **fields) if label_smoothing else Full(**fields)


class Full(Head):
    """The loss `log Z − z_y + z_loss · (log Z)²`, with each logit capped as `c · tanh(z / c)`.

    The parameters are `{"embedding": [V, d], "bias": [V]}`. The bias may be None. Rows past V, if
    any, are padding.
    """

    initial_bias: Array
    soft_cap: float | None = static(default=None)
    z_loss: float = static(default=0.0)
    max_memory: int | None = static(default=None)

    tieable: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        embedding = init_table(key, self.vocab_size, self.dim)
        return {"embedding": embedding, "bias": jnp.array(self.initial_bias)}

    def block(self, params: Params, hidden: Hidden) -> LogitBlock:
        """The logits whose softmax is the head's distribution."""
        table, bias = jnp.asarray(params["embedding"]), params.get("bias")
        if bias is not None:  # The table may be padded where the bias is not.
            bias = jnp.pad(jnp.asarray(bias), (0, len(table) - bias.shape[0]))
        return LogitBlock(hidden, table, bias, self.soft_cap)

    def sweeps(self, params: Params, hidden: Hidden) -> list[WordScorer]:
        (block,) = centered([self.block(params, hidden)], self.vocab_size)
        return [block_scorer(block, self.vocab_size)]

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        # The scores are the logits themselves, which a self-normalised head makes log p. Only a
        # shift of the bias so large that it would cost them digits is taken off.
        (block,) = centered([self.block(params, hidden)], self.vocab_size)
        if (shift := block.bias_shift) is not None:
            block = block._replace(bias_shift=jnp.where(abs(shift) > 1024, shift, 0))
        return block_scores(block, ids)

    def log_probs(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        return fused.statistics(self._softmax(params, hidden, targets), self._placement).log_prob

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        return self._cross_entropy(params, tokens, z_loss=self.z_loss or None)

    def _softmax(self, params: Params, hidden: Hidden, targets: Array) -> fused.Softmax:
        block = self.block(params, hidden)
        stop = None if block.rows == self.vocab_size else self.vocab_size
        return fused.Softmax([block], targets, stop=stop, max_memory=self.max_memory)

    def _cross_entropy(self, params: Params, tokens: Tokens, **options: float | None) -> Array:
        wanted = fused.ExtraSums(mean_log_prob="label_smoothing" in options)
        softmax = self._softmax(params, tokens.hidden, tokens.targets).replace(wanted=wanted)
        return fused.total_loss(
            [softmax], tokens.shares, self._placement, fused.cross_entropy, **options
        )

    def _search_vocabulary(
        self, function: split_table.Search[Any], params: Params, hidden: Hidden, per_token: Any
    ) -> Any:
        block = self.block(params, hidden)
        return split_table.search(function, block, self.vocab_size, per_token, self._placement)

    def _refuse_misshapen(self, params: Params) -> None:
        """The table may be padded, and the bias may be missing."""
        require("embedding" in params, f"params has no 'embedding', but {sorted(params)}.")
        shape, bias = params["embedding"].shape, params.get("bias")
        require(
            shape[1:] == (self.dim,) and shape[0] >= self.vocab_size,
            f"params['embedding'] must have shape {(self.vocab_size, self.dim)}, not {shape}.",
        )
        require(
            bias is None or bias.shape in ((shape[0],), (self.vocab_size,)),
            f"params['bias'] must have shape ({shape[0]},), not {getattr(bias, 'shape', None)}.",
        )


class Smoothed(Full):
    """`log Z − (1 − ε) z_y − ε mean(z)`: ε of each target is spread over all words.

    Szegedy et al., 2016, section 7: https://arxiv.org/abs/1512.00567.
    """

    smoothing: float = static()

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        return self._cross_entropy(
            params, tokens, z_loss=self.z_loss or None, label_smoothing=self.smoothing
        )
