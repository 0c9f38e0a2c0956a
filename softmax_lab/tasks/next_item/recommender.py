"""A trained recommender: the best items for a history, and the rank of the item that followed."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.errors import require
from softmax_lab.heads.base import Head
from softmax_lab.ids import checked_rows
from softmax_lab.models.attention_maps import Maps
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.models.inputs import Embedding
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.model_setup import build_model
from softmax_lab.tasks.next_item.settings import MODELS, NextItemSettings
from softmax_lab.tasks.task import Params, SavedRun, for_host

EMBEDDING_SCALE = 0.02
"""The item vectors' first size, as in Klenitskiy and Vasilev (2023)."""
EVENTS_AT_ONCE, MOST_ROWS = 2**15, 1024


def network_of(settings: NextItemSettings, body: Any, head: Head) -> Network:
    """The item table, the body and the head."""
    require(isinstance(body, CausalTransformer), "A recommender's model must be our transformer.")
    tied = head.tieable if settings.tie_embeddings is None else settings.tie_embeddings
    require(
        head.tieable or not tied,
        f"tie_embeddings needs a head with one row for each item, which {head.spec} is not.",
    )
    return Network(Embedding(head.vocab_size, body.width, EMBEDDING_SCALE), head, body, tied, False)


class Recommender:
    """A next-item model with its catalogue. `load_model` makes one.

    Attributes:
        items: The items' names, by id.
        head, head_params: Its output layer, a `heads.Head`, and that layer's parameters.
        context: It reads this many of a history's last events.
    """

    def __init__(
        self,
        network: Network,
        params: Params,
        items: Sequence[str],
        counts: np.ndarray,
        context: int,
    ) -> None:
        self._network, self._params, self._counts = network, params, counts
        self.items, self.context = items, context
        self.head, self.head_params = network.head, network.head_params(params)

    @classmethod
    def from_run(cls, saved: SavedRun) -> "Recommender":
        """The model at a run's checkpoint."""
        settings, catalogue = cast(NextItemSettings, saved.settings), saved.assets["catalogue"]
        network = network_of(settings, build_model(MODELS, settings), stored_head.read(saved))
        counts, params = np.array(catalogue["counts"]), jax.device_put(saved.params)
        return cls(network, params, catalogue["items"], counts, settings.context)

    def recommend(self, histories: Sequence[Sequence[Any]], k: int = 10) -> list[list[str]]:
        """For each history, the names of the k likeliest next items that it does not hold.

        A history lists item names, the oldest first. An unknown item is skipped, and a history with
        no known item gets the most popular ones. A list is shorter only if the catalogue runs out.
        """
        require(isinstance(k, int | np.integer) and k >= 1, f"k must be at least 1, not {k!r}.")
        require(
            not any(isinstance(own, str) or not hasattr(own, "__iter__") for own in histories),
            "recommend takes a list of histories, each a list of item names.",
        )
        ids, k = self._ids, min(int(k), len(self.items))
        known = [
            np.array([ids[str(x)] for x in own if str(x) in ids], np.int32) for own in histories
        ]
        found = np.tile(self.by_popularity[:k], (len(known), 1))
        for rows, seen, hidden in self.batches(known):
            found[rows] = np.asarray(self.head.top_k(self.head_params, hidden, k, seen)[1])[
                : len(rows)
            ]
        return [[self.items[index] for index in own if index >= 0] for own in found.tolist()]

    def attention(self, tokens: Any) -> Maps:
        """Every layer's attention weights, for indices into `items` that are padded with −1."""
        return self._network.attention(self._params, checked_rows(tokens, len(self.items)))

    def ranks(self, histories: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
        """How many items come before each target, not counting the others in its history."""
        found = np.zeros(len(targets), np.int64)
        for rows, seen, hidden in self.batches(histories):
            own = np.resize(targets[rows], len(seen))
            others = np.where(seen == own[:, None], -1, seen)
            found[rows] = np.asarray(_ranks(self.head, self.head_params, hidden, own, others))[
                : len(rows)
            ]
        return found

    def popularity_ranks(self, histories: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
        """`ranks`, for the ranking by training counts."""
        places = np.argsort(self.by_popularity)
        pairs = zip(histories, places[targets], strict=True)
        return np.array([place - np.sum(places[np.unique(own)] < place) for own, place in pairs])

    @functools.cached_property
    def by_popularity(self) -> np.ndarray:
        """The ids, from the commonest item in training down."""
        return np.argsort(-self._counts, kind="stable")

    def batches(
        self, histories: Sequence[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Array]]:
        """Histories of like lengths: their indices, their ids padded with −1, and their vectors.

        There are few shapes, since each is compiled anew. So a batch may end in repeated rows.
        """
        lengths = np.array([len(own) for own in histories], np.int64)
        shortest, width = 1, 8
        while shortest <= lengths.max(initial=0):
            group = np.flatnonzero((shortest <= lengths) & (lengths <= width))
            size = min(
                MOST_ROWS, max(1, EVENTS_AT_ONCE // width), 1 << (len(group) - 1).bit_length()
            )
            for start in range(0, len(group), size):
                rows, seen = group[start : start + size], np.full((size, width), -1, np.int32)
                for row, index in zip(seen, np.resize(rows, size).tolist(), strict=True):
                    row[: lengths[index]] = histories[index][::-1]
                yield rows, seen, _last_hidden(self._network, self._params, seen[:, : self.context])
            shortest, width = width + 1, 4 * width

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.items)}


@jax.jit
def _last_hidden(network: Network, params: Params, newest_first: Array) -> Array:
    last = jnp.sum(newest_first >= 0, axis=1, keepdims=True) - 1
    places = last - jnp.arange(newest_first.shape[1])
    ids = jnp.where(places < 0, -1, jnp.take_along_axis(newest_first, jnp.maximum(places, 0), 1))
    return jnp.take_along_axis(network.hidden(params, ids, ())[0], last[..., None], 1)[:, 0]


@jax.jit
def _ranks(head: Head, params: Params, hidden: Array, targets: Array, exclude: Array) -> Array:
    return for_host(head.target_rank(params, hidden, targets, exclude=exclude))
