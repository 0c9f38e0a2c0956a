"""Which head should a recommender use? NDCG@10 against training time on Amazon Beauty.

    python -m experiments.heads.recommenders EVENTS_FILE

The file is `data/beauty.txt` of Klenitskiy and Vasilev (2023), antklen/sasrec-bert4rec-recsys23.
Every head has the config's own settings, which were chosen with `sampled` on validation users.
"""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

import softmax_lab
from experiments import recording
from experiments.sizes import TOY
from softmax_lab import heads
from softmax_lab.heads.sampled import ImportanceSampling
from softmax_lab.studies.head_timing import seconds

SEEDS = {
    "sampled": 3,
    "uncorrected": 1,
    "nce": 1,
    "negative_sampling": 1,
    "adaptive": 1,
    "class_based": 1,
    "tree": 1,
    "full": 1,
}
PUBLISHED = {
    "SASRec, full softmax": (0.0327, 0.0533),
    "SASRec, 3,000 uniform negatives": (0.0295, 0.0490),
}


class Uncorrected(ImportanceSampling):
    """A softmax over the target and the samples, without the log(K q) that corrects for q."""

    def log_expected(self, ids: Any) -> Any:
        return 0 * super().log_expected(ids)


def uncorrected(counts: np.ndarray, dim: int) -> heads.Head:
    """`sampled` without its correction."""
    corrected = heads.make("sampled", counts=counts, dim=dim)
    return Uncorrected(
        **{f.name: getattr(corrected, f.name) for f in dataclasses.fields(corrected)}
    )


def training_seconds(run: str) -> float:
    """At the pace of the run's fastest fifth, which other work on the machine disturbs least."""
    steps, clock = np.array([(0, 0), *recording.history(run, "seconds").items()]).T
    return 5 * np.diff(np.interp(np.linspace(0, steps[-1], 6), steps, clock)).min()


def top_k_milliseconds(run: str) -> list[float]:
    """For each of 30 batches of 32 histories of five items, drawn by popularity."""
    model, rng = softmax_lab.load_model(recording.RUNS / run), np.random.default_rng(0)
    ranks = (len(model.items) ** rng.random((30, 32, 5))).astype(int) - 1
    batches = (next(model.batches(list(own))) for own in model.by_popularity[ranks])

    def timed(seen: Any, hidden: Any) -> float:
        arguments = model.head_params, hidden, 10, seen
        return seconds(lambda: jax.block_until_ready(model.head.top_k(*arguments)), budget=0)

    return [1e3 * timed(seen, hidden) for _, seen, hidden in batches]


def main() -> None:
    heads.register("uncorrected", uncorrected)
    keys = {"steps": 2} if TOY else {"data.source": sys.argv[1]}
    rows, results, (figure, (axes,)) = [], {}, recording.panels(1, 1)
    figure.set_size_inches(6.4, 3.6)
    for (head, seeds), marker in zip(SEEDS.items(), "os^vD<>P", strict=True):
        runs = [
            recording.train(
                f"recommenders/{head}_{seed}", "next_item", {**keys, "head": head, "seed": seed}
            )
            for seed in range(seeds)
        ]
        ndcg, hits = (
            [run["metrics"][f"test/{m}_at_10"] for run in runs] for m in ("ndcg", "hit_rate")
        )
        times = [training_seconds(f"recommenders/{head}_{seed}") for seed in range(seeds)]
        top_k = top_k_milliseconds(f"recommenders/{head}_0")
        cells = (
            recording.listed(ndcg, ".4f"),
            recording.listed(hits, ".4f"),
            recording.listed(times, ".0f"),
        )
        name = "`sampled` without its correction" if head == "uncorrected" else f"`{head}`"
        rows.append([name, *cells, f"{np.median(top_k):.1f}, {max(top_k):.1f}"])
        results[head] = {"ndcg": ndcg, "hit_rate": hits, "seconds": times}
        axes.plot(times, ndcg, marker, label=head, fillstyle="none")
    popular = [runs[0]["metrics"][f"test/popularity_{m}_at_10"] for m in ("ndcg", "hit_rate")]
    others = {"Popularity": popular} | {
        f"Published: {name}": own for name, own in PUBLISHED.items()
    }
    rows += [[name, f"{own[0]:.4f}", f"{own[1]:.4f}", "", ""] for name, own in others.items()]
    header = ["Head", "Test NDCG@10", "Hit rate@10", "Training, s", "`top_k` ms: median, slowest"]
    recording.save_results("recommenders", results)
    recording.publish_table("recommenders", header, rows)
    axes.axhline(popular[0], color="gray", linestyle=":", label="popularity")
    axes.axhline(
        PUBLISHED["SASRec, full softmax"][0], color="gray", linestyle="--", label="published SASRec"
    )
    axes.set(xlabel="seconds of training", ylabel="test NDCG@10", xlim=(0, None), ylim=(0, None))
    figure.legend(loc="outside right center", frameon=False)
    recording.save_figure("recommenders", figure)


if __name__ == "__main__":
    main()
