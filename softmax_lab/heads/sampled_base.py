"""What the sampled losses share: drawing words, and reading only their rows of the table."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab import optim, variants
from softmax_lab.errors import require
from softmax_lab.heads.base import Key, Params
from softmax_lab.heads.full import Full
from softmax_lab.heads.initializers import log_table
from softmax_lab.heads.kernels import gathered
from softmax_lab.heads.kernels.blocks import LogitBlock, centered
from softmax_lab.heads.options import check_soft_cap
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens, weighted_losses
from softmax_lab.heads.vocabulary import proposals
from softmax_lab.heads.vocabulary.counts import unigram

MAX_SAMPLES = 2**24

PerToken = Float[Array, " tokens"]
PerSample = Float[Array, "tokens samples"]
Targets = Int[Array, " tokens"]
Samples = Int[Array, " samples"]
Proposal = variants.Variant[np.ndarray]


class Sampled(Full):
    """A head whose loss reads only the rows of the targets and the samples."""

    num_samples: int = static()

    stochastic: ClassVar[bool] = True
    shift_invariant: ClassVar[bool] = False
    """Whether adding one number to all logits leaves the loss as it is."""

    def draw(self, targets: Targets, key: PRNGKeyArray) -> Samples:
        """The words to compare the targets with; -1 pads."""
        raise NotImplementedError

    def token_losses(
        self, target_logits: PerToken, sample_logits: PerSample, targets: Targets, samples: Samples
    ) -> PerToken:
        """Each token's loss. Any finite value will do where the target is -1."""
        raise NotImplementedError

    def candidates(self, tokens: Tokens, key: Key) -> Int[Array, " candidates"]:
        """The targets, then the samples: all the words that a loss reads. -1 pads."""
        assert key is not None
        return jnp.concatenate([tokens.targets, self.draw(tokens.weighted_targets, key)])

    def loss_on_rows(self, rows: Params, tokens: Tokens, candidates: Array) -> Float[Array, ""]:
        """The loss, given the `"embedding"` and any `"bias"` of each candidate."""
        hidden, targets, shares = tokens
        count, biases = targets.size, rows.get("bias")
        target_vectors, sample_vectors = jnp.split(rows["embedding"], [count])
        samples, target_biases, sample_biases = candidates[count:], None, None
        if biases is not None:
            target_biases = biases[:count]
            sample_biases = jnp.where(samples < 0, -jnp.inf, biases[count:])
        block = LogitBlock(hidden, sample_vectors, sample_biases, self.soft_cap)
        if self.shift_invariant:
            (block,) = centered([block])
        of_targets, of_samples = gathered.products(hidden, target_vectors, sample_vectors)
        target_logits = block.logits(of_targets, target_biases, None)
        sample_logits = block.logits(of_samples, sample_biases, None)
        losses = self.token_losses(target_logits, sample_logits, targets, samples)
        return weighted_losses(shares, jnp.where(targets < 0, 0, losses)).sum()

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        candidates = self.candidates(tokens, key)
        return self.loss_on_rows(_rows(params, candidates), tokens, candidates)

    def batch_grad(self, params: Params, tokens: Tokens, key: Key) -> tuple[Array, tuple[Any, Any]]:
        candidates = self.candidates(tokens, key)

        def loss(rows: Params, hidden: Array) -> Array:
            return self.loss_on_rows(rows, tokens._replace(hidden=hidden), candidates)

        def row_grad(name: str, grad: Any) -> Any:
            return jax.tree.map(
                lambda table: optim.embedding_grad(table, candidates, grad), params[name]
            )

        # Without the barrier XLA may gather again after the update's write, and copy the table.
        rows = jax.lax.optimization_barrier(_rows(params, candidates))
        value, (by_rows, by_hidden) = jax.value_and_grad(loss, argnums=(0, 1))(rows, tokens.hidden)
        return value, ({name: row_grad(name, grad) for name, grad in by_rows.items()}, by_hidden)


class FromProposal(Sampled):
    """A head that draws K words with replacement from a proposal q.

    `thresholds` and `aliases` are q's alias table: see `proposals.alias_table`.
    """

    proposal: str = static()
    log_q: Array
    thresholds: Array
    aliases: Array

    @classmethod
    def from_counts(
        cls,
        counts: np.ndarray,
        dim: int,
        num_samples: int,
        proposal: Proposal,
        soft_cap: float | None,
    ) -> Any:
        """A head of this class, with the proposal's tables."""
        check_samples(num_samples)
        check_soft_cap(soft_cap)
        q = proposals.probabilities(proposal, counts)
        thresholds, aliases = proposals.alias_table(q)
        return cls(
            vocab_size=len(counts),
            dim=dim,
            soft_cap=soft_cap,
            num_samples=num_samples,
            proposal=proposals.PROPOSALS.fill(proposal),
            initial_bias=log_table(cls.starting_odds(unigram(counts), q, num_samples)),
            log_q=log_table(q),
            thresholds=jnp.asarray(thresholds),
            aliases=jnp.asarray(aliases),
        )

    @staticmethod
    def starting_odds(p: np.ndarray, q: np.ndarray, num_samples: int) -> np.ndarray:
        """`exp(bias)` before training, from the unigram distribution p."""
        return p

    def draw(self, targets: Targets, key: PRNGKeyArray) -> Samples:
        return proposals.draw(key, self.thresholds, self.aliases, self.num_samples)

    def log_expected(self, ids: Array) -> Array:
        """`log(K q)`: how often each word is expected among the samples."""
        return self.log_q[ids] + float(np.log(self.num_samples))


def check_samples(num_samples: int) -> None:
    """Refuses a number of samples that is impossible."""
    require(
        1 <= num_samples <= MAX_SAMPLES,
        f"num_samples must be from 1 to {MAX_SAMPLES:,}, not {num_samples}.",
    )


def _rows(params: Params, candidates: Array) -> Params:
    """The candidates' rows. A bias of −∞ rules a word out, so its vector is not even read."""
    rows = {name: params[name] for name in ("embedding", "bias") if name in params}
    if rows.get("bias") is not None:
        rows["bias"] = gathered.take_rows(rows["bias"], candidates)
        candidates = jnp.where(rows["bias"] == -jnp.inf, -1, candidates)
    return rows | {"embedding": gathered.take_rows(rows["embedding"], candidates)}
