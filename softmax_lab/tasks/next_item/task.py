"""Recommends each user's next item, and is tested on each user's last event."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from softmax_lab import heads
from softmax_lab.data import events, packing
from softmax_lab.errors import require
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.next_item.recommender import Recommender, network_of
from softmax_lab.tasks.next_item.settings import NextItemSettings
from softmax_lab.tasks.task import Evaluation, History, Params, Task

CUTOFF = 10


def build(settings: NextItemSettings, model: Any, history: History) -> Task:
    """Leaves one out: a user's last event is the test target, and the one before it validates."""
    require(not settings.init_from, "A recommender does not take init_from.")
    data = events.load(settings.data)
    starts, ends = data.bounds[:-1], data.bounds[1:]
    tested = np.flatnonzero(ends - starts >= 3)  # Any other user only trains.
    require(
        tested.size, f"No user in {settings.data.source} has the three events that a test needs."
    )
    is_training = np.ones(len(data.ids), bool)
    is_training[ends[tested] - 1] = is_training[ends[tested] - 2] = False
    counts = np.bincount(data.ids[is_training], minlength=len(data.items))
    rows = packing.pack(_sequences(data, is_training, settings.context), settings.context)
    validated = np.sort(np.random.RandomState(0).permutation(tested)[: settings.valid_users])

    if history.resumed:
        head = stored_head.read(history.resumed)
    else:
        head = heads.make(settings.head, counts=counts, dim=model.width)
    network, size = network_of(settings, model, head), settings.batch_size

    def read(drawn: Any) -> packing.Rows:
        row, step = (own.astype(np.int64) for own in drawn)
        return packing.shuffled(rows, step * size + row, settings.seed)

    def held_out(users: np.ndarray, from_end: int) -> tuple[list[np.ndarray], np.ndarray]:
        places = ends[users] - from_end
        return [data.ids[a:b] for a, b in zip(starts[users], places, strict=True)], data.ids[places]

    def evaluate(params: Params, final: bool) -> Evaluation:
        trained = Recommender(network, params, data.items, counts, settings.context)
        scalars = _metrics("valid/", trained.ranks(*held_out(validated, 2)))
        if final:
            test = held_out(tested, 1)
            scalars |= _metrics("test/", trained.ranks(*test))
            scalars |= _metrics("test/popularity_", trained.popularity_ranks(*test))
        return Evaluation(scalars)

    assets, tables = stored_head.contents(head)
    sizes = {"users": len(starts), "events": len(data.ids), "test_users": len(tested)}
    return Task(
        init=network.init,
        batch=lambda constants, key, step: (jnp.arange(size), jnp.full(size, step)),
        read=read,
        loss_weight=packing.Rows.target_count,
        loss_and_grad=lambda constants, *rest: constants["network"].loss_and_grad(*rest),
        evaluate=evaluate,
        best_by=f"valid/ndcg_at_{CUTOFF}",
        maximize=True,
        tests_best=True,
        tokens_per_step=max(1, round(size * rows.target_count() / len(rows.ids))),
        constants={"network": network},
        variants={"head": head.spec},
        facts={
            **stored_head.facts(network),
            **sizes,
            "steps_per_epoch": -(-len(rows.ids) // size),
            "data_checksum": data.checksum(),
        },
        assets={"catalogue": {"items": list(data.items), "counts": counts.tolist()}} | assets,
        tables=tables,
    )


def _sequences(data: events.Histories, is_training: np.ndarray, context: int) -> packing.Sequences:
    """Each training event with the one before it. A long history is cut into several sequences."""
    user = np.repeat(np.arange(len(data.bounds) - 1, dtype=np.int32), np.diff(data.bounds))
    places = 1 + np.flatnonzero(is_training[1:] & (user[1:] == user[:-1]))
    require(places.size, "No user has two events to train on, beside the two that are held out.")
    user = user[places]
    # The cuts are counted from a history's end, so that its newest events have a whole context.
    left = np.searchsorted(user, user, side="right") - np.arange(len(user))
    is_first = (left % context == 0) | (np.diff(user, prepend=-1) != 0)
    bounds = np.append(np.flatnonzero(is_first), len(user))
    return packing.Sequences(data.ids[places - 1], data.ids[places], bounds)


def _metrics(prefix: str, ranks: np.ndarray) -> dict[str, float]:
    """NDCG is the mean of [r < 10] / log₂(r + 2), and the hit rate that of [r < 10]."""
    hits = ranks < CUTOFF
    return {
        f"{prefix}ndcg_at_{CUTOFF}": float(np.mean(hits / np.log2(ranks + 2))),
        f"{prefix}hit_rate_at_{CUTOFF}": float(np.mean(hits)),
    }
