"""The contract that every head keeps."""

import functools
import numbers
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from softmax_lab.errors import InputError, require
from softmax_lab.heads import options, parameters
from softmax_lab.heads.kernels import sharding, streaming
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction import methods, split_table
from softmax_lab.heads.prediction.exclusion import Exclusion
from softmax_lab.heads.pytree import Pytree, compiled, static
from softmax_lab.heads.tokens import (
    Tokens,
    Values,
    check_hidden,
    flatten,
    for_each_row,
    from_rows,
    id_lists,
    to_rows,
    weighted_losses,
)
from softmax_lab.ids import check_ids

Params = Mapping[str, Any]
Hidden = Float[Array, "tokens dim"]
Key = PRNGKeyArray | None

Vectors = Annotated[Values, "*batch dim"]
PerPosition = Annotated[Values, "*batch"]
IdLists = Annotated[Values, "*#batch m"]


class Head(Pytree):
    """An output layer over `vocab_size` tokens: an immutable pytree whose leaves are fixed arrays.

    `hidden` is `[..., dim]` and `targets` is `[...]`. A position with weight 0 or a negative target
    is masked. Only `loss` and `value_and_sparse_grad` multiply in bfloat16; the rest use float32.

    A new head defines `init` and the hook `logits`. The hooks after it follow from those two, and
    a head overrides them where it knows a faster way. Hooks check nothing, and see flat batches
    that the public methods have checked and masked. So call `log_prob` and `score`, and never the
    hooks `log_probs` and `scores`.
    """

    vocab_size: int = static()
    dim: int = static()
    spec: str = static(default="")

    tieable: ClassVar[bool] = False
    """Whether `params["embedding"]` is `[V, dim]` in the caller's order, fit for the input too."""
    stochastic: ClassVar[bool] = False
    """Whether the loss needs a key."""
    factorized: ClassVar[bool] = False
    """Whether `sweeps` yields log-probabilities, rather than logits."""
    _placement: ClassVar[sharding.Placement] = sharding.Placement()
    """How a mesh splits the arguments of the public method that is running: see `compiled`."""

    @property
    def normalized(self) -> bool:
        """Whether the probabilities sum to one. If not, a perplexity is an upper bound."""
        return True

    def __repr__(self) -> str:
        return f"<head {self.spec} over {self.vocab_size:,} words, dim {self.dim}>"

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Fresh parameters."""
        raise NotImplementedError

    @compiled
    def loss(
        self,
        params: Params,
        hidden: Vectors,
        targets: PerPosition,
        weights: PerPosition | None = None,
        key: Key = None,
    ) -> Float[Array, ""]:
        """The training objective, `Σ w·loss / Σ |w|`: a log-likelihood only on exact heads."""
        return self.batch_loss(params, self._tokens(params, hidden, targets, weights, key), key)

    @functools.partial(compiled, result_specs=sharding.like_the_inputs)
    def value_and_sparse_grad(
        self,
        params: Params,
        hidden: Vectors,
        targets: PerPosition,
        weights: PerPosition | None = None,
        key: Key = None,
    ) -> tuple[Float[Array, ""], tuple[PyTree, Float[Array, "*batch dim"]]]:
        """`loss, (grads, hidden_grad)`. A matrix's gradient is an `optim.RowGrad` where cheaper."""
        tokens, hidden = self._tokens(params, hidden, targets, weights, key), jnp.asarray(hidden)
        loss, (grads, hidden_grad) = self.batch_grad(params, tokens, key)
        return loss, (grads, from_rows(hidden_grad, hidden.shape[:-1]).astype(hidden.dtype))

    @compiled
    def log_prob(
        self, params: Params, hidden: Vectors, targets: PerPosition
    ) -> Float[Array, "*batch"]:
        """The exact log p(target): 0 at a negative target, and NaN at one past the vocabulary."""
        self._refuse_misshapen(params)
        rows, ids, _ = flatten(hidden, targets, None, vocab_size=self.vocab_size, dim=self.dim)
        targets = check_ids(targets, "targets")
        values = from_rows(self.log_probs(params, rows.astype(precise(rows)), ids), targets.shape)
        return jnp.select([targets < 0, targets >= self.vocab_size], [0, jnp.nan], values)

    @compiled
    def log_softmax(self, params: Params, hidden: Vectors) -> Float[Array, "*batch vocab"]:
        """The log-probability of every token."""
        rows, shape = self._rows(params, hidden)
        scores = streaming.collect(self.sweeps(parameters.widened(params), rows))
        normalize = streaming.at_most_zero if self.factorized else jax.nn.log_softmax
        return from_rows(normalize(scores), shape)

    @compiled
    def score(self, params: Params, hidden: Vectors, ids: IdLists) -> Float[Array, "*batch m"]:
        """log p of a few ids, up to a constant a row: −∞ at a negative id, NaN past the last."""
        rows, shape = self._rows(params, hidden)
        ids = id_lists(ids, shape, "ids")
        scores = self.scores(params, rows, jnp.clip(ids, 0, self.vocab_size - 1))
        scores = jnp.select([ids < 0, ids >= self.vocab_size], [-jnp.inf, jnp.nan], scores)
        return from_rows(scores, shape)

    def top_k(
        self,
        params: Params,
        hidden: Vectors,
        k: Annotated[Values, ""],
        exclude: IdLists | None = None,
    ) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
        """`(log_probs, ids)` of the k likeliest tokens that are not in `exclude`, best first.

        The answer is exact. `tree` and `class_based` find it without reading most of their tokens.

        Args:
            params: What `init` returned.
            hidden: `[..., dim]`.
            k: From 1 to the vocabulary's size, and static under `jit`.
            exclude: Ids to skip, padded with −1: `[m]` for all rows alike, or `[..., m]`. They
                keep their probability, so the other tokens' is not renormalised.

        Returns:
            Two arrays `[..., k]`. Where fewer than k tokens remain, the rest are `(-inf, -1)`.
        """
        if not (isinstance(k, numbers.Integral) and 1 <= int(k) <= self.vocab_size):
            raise InputError(
                f"k must be a whole number from 1 to {self.vocab_size} (static under jit), not {k}."
            )
        return self._top_k(params, hidden, exclude, k=int(k))

    def sample(
        self,
        params: Params,
        hidden: Vectors,
        key: PRNGKeyArray,
        temperature: Annotated[Values, "*#batch"] = 1.0,
        *,
        top_k: Annotated[Values, ""] | None = None,
        top_p: Annotated[Values, "*#batch"] | None = None,
    ) -> Int[Array, "*batch"]:
        """One id for each hidden state, drawn from `p ** (1 / temperature)`, renormalised.

        The temperature comes first, then `top_k`, and then `top_p` on what is left. At temperature
        1 with neither, the hierarchical heads draw one decision after another, and read only the
        rows that those need.

        Args:
            params: What `init` returned.
            hidden: `[..., dim]`.
            key: A random key. Each row gets noise of its own.
            temperature: At least 0: one number, or one for each row. 0 gives the first token of the
                method `top_k`.
            top_k: Keeps only this many of the likeliest tokens (Fan et al., 2018,
                https://arxiv.org/abs/1805.04833). It is static under `jit`.
            top_p: Keeps the fewest likeliest tokens whose probabilities sum to at least this
                (Holtzman et al., 2020, https://arxiv.org/abs/1904.09751). It is above 0 and at
                most 1: one number, or one for each row.
        """
        temperature = options.check_sampling_temperature(temperature)
        top_p, k = options.check_top_p(top_p), options.check_top_k(top_k, self.vocab_size)
        kinds = methods.kinds_of(self, temperature, k, top_p)
        return self._sample(params, hidden, key, temperature, top_p, k=k, kinds=kinds)

    @compiled
    def target_rank(
        self,
        params: Params,
        hidden: Vectors,
        targets: PerPosition,
        *,
        exclude: IdLists | None = None,
    ) -> Int[Array, "*batch"]:
        """Each target's place in `top_k`, ties included: 0 where it is the best.

        Recall@k is the mean of `rank < k` over the rows that are not masked, and NDCG that of
        `1 / log2(rank + 2)`. A token whose score is NaN comes before the target.

        Args:
            params: What `init` returned.
            hidden: `[..., dim]`.
            targets: `[...]`. A negative one gets −1, and one past the vocabulary `vocab_size`.
            exclude: Ids that do not count, as for `top_k`. A target among them gets `vocab_size`.
        """
        self._refuse_misshapen(params)
        rows, ids, _ = flatten(hidden, targets, None, vocab_size=self.vocab_size, dim=self.dim)
        targets = check_ids(targets, "targets")
        exclusion = self._exclusion(exclude, targets.shape)
        ranks = methods.ranks(self, params, rows.astype(precise(rows)), ids, exclusion)
        is_no_word = [targets < 0, targets >= self.vocab_size]
        return jnp.select(is_no_word, [-1, self.vocab_size], from_rows(ranks, targets.shape))

    def for_inference(self, params: Params) -> tuple[Any, Params]:
        """A head and parameters with the same probabilities, with any one-off work done."""
        return self, params

    # The hooks.

    def logits(
        self, params: Params, hidden: Hidden, ids: Int[Array, " words"]
    ) -> Float[Array, "tokens words"]:
        """Hook: the logit z_w of each of these words for each token.

        Args:
            params: What `init` returned.
            hidden: In at least float32.
            ids: Any of the vocabulary's ids, in any order. They may be traced.
        """
        raise NotImplementedError

    def sweeps(self, params: Params, hidden: Hidden) -> list[WordScorer]:
        """Hook: how to score all words a few at a time, for `log_softmax` and to predict.

        Returns:
            Scorers that between them list each word once. They give logits or, if the head is
            `factorized`, log-probabilities. Of several, each must have `ids`.
        """

        def logits(start: Any, count: int) -> Array:
            return self.logits(params, hidden, start + jnp.arange(count))

        return [WordScorer(self.vocab_size, logits)]

    def scores(
        self, params: Params, hidden: Hidden, ids: Int[Array, "tokens m"]
    ) -> Float[Array, "tokens m"]:
        """Hook behind `score`, unchecked: log p of each token's own ids, up to a constant a token.

        Every id lies in the vocabulary. The default asks `logits`, token by token.
        """
        return jax.vmap(lambda row, own: self.logits(params, row[None], own)[0])(hidden, ids)

    def log_probs(
        self, params: Params, hidden: Hidden, targets: Int[Array, " tokens"]
    ) -> Float[Array, " tokens"]:
        """Hook behind `log_prob`, unchecked: the exact `log p(target) = z_y − log Σ_w exp z_w`.

        A masked token has target −1 and a zero hidden state, and any finite value will do for it.
        The default goes through `sweeps`.
        """
        return streaming.log_probs(self.sweeps(parameters.widened(params), hidden), targets)

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Float[Array, ""]:
        """Hook behind `loss`: `Σ tokens.shares · loss`, where the default loss is `−log_probs`.

        `tokens.hidden` may be bfloat16. `key` is never None if the head is `stochastic`.
        """
        hidden = tokens.hidden.astype(precise(tokens.hidden))
        return weighted_losses(tokens.shares, -self.log_probs(params, hidden, tokens.targets)).sum()

    def batch_grad(self, params: Params, tokens: Tokens, key: Key) -> tuple[Array, tuple[Any, Any]]:
        """Hook behind `value_and_sparse_grad`. It receives what `batch_loss` does.

        Returns:
            `loss, (grads, hidden_grad)`. `grads` is shaped like `params`, but any table's may be
            an `optim.RowGrad`. `hidden_grad` is `[tokens, dim]`.
        """

        def loss(params: Params, hidden: Array) -> Array:
            return self.batch_loss(params, tokens._replace(hidden=hidden), key)

        return jax.value_and_grad(loss, argnums=(0, 1))(params, tokens.hidden)

    # What only the built-in heads override.

    def _refuse_misshapen(self, params: Params) -> None:
        """Gathers clamp their indices, so a table of the wrong shape would go unnoticed."""
        if type(self).__module__.startswith("softmax_lab."):
            parameters.check_shapes(self, params)

    def _search_vocabulary(
        self, function: split_table.Search[Any], params: Params, hidden: Hidden, per_token: Any
    ) -> Any:
        """`function` over each part of the vocabulary: see `split_table.search`."""
        return function(self.sweeps(params, hidden), hidden.shape[0], per_token, None)

    def _prediction_shortcuts(self) -> methods.Shortcuts:
        """The head's ways to predict without scoring every word."""
        return methods.Shortcuts()

    # What the public methods share.

    @functools.partial(compiled, static_argnames="k")
    def _top_k(self, params: Params, hidden: Any, exclude: Any, *, k: int) -> tuple[Array, Array]:
        rows, shape = self._rows(params, hidden)
        log_probs, ids = methods.top_k(self, params, rows, k, self._exclusion(exclude, shape))
        return from_rows(log_probs, shape), from_rows(ids, shape)

    @functools.partial(compiled, static_argnames=("k", "kinds"))
    def _sample(
        self,
        params: Params,
        hidden: Any,
        key: PRNGKeyArray,
        temperature: Any,
        top_p: Any,
        *,
        k: int | None,
        kinds: frozenset[methods.TemperatureKind],
    ) -> Array:
        rows, shape = self._rows(params, hidden)
        temperature = for_each_row(temperature, shape, "temperature").astype(rows.dtype)
        if top_p is not None:
            top_p = for_each_row(top_p, shape, "top_p").astype(rows.dtype)
        ids = methods.sample(self, params, rows, key, temperature, k, top_p, kinds)
        return from_rows(ids, shape)

    def _exclusion(self, exclude: Any, shape: tuple[Any, ...]) -> Exclusion:
        if exclude is None or (isinstance(exclude, list | tuple) and not exclude):
            return Exclusion()
        exclude = check_ids(exclude, "exclude")
        if exclude.ndim == 1:
            return Exclusion.for_all(exclude, self.vocab_size)
        return Exclusion.for_each(id_lists(exclude, shape, "exclude"), self.vocab_size)

    def _tokens(self, params: Params, hidden: Any, targets: Any, weights: Any, key: Key) -> Tokens:
        require(key is not None or not self.stochastic, f"{self.spec} samples, and needs a key.")
        self._refuse_misshapen(params)
        return flatten(hidden, targets, weights, vocab_size=self.vocab_size, dim=self.dim)

    def _rows(self, params: Params, hidden: Any) -> tuple[Array, tuple[Any, ...]]:
        self._refuse_misshapen(params)
        hidden = check_hidden(hidden, self.dim)
        return to_rows(hidden.astype(precise(hidden)), hidden.shape[:-1]), hidden.shape[:-1]
