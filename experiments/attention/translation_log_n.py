"""Does ln n help translation? Multi30k with all lengths, and from short sentences to long ones.

python -m experiments.attention.translation_log_n   # further flags go to the sweep
"""

import itertools
import sys
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict
from sacrebleu.metrics import BLEU

import softmax_lab
from experiments import recording
from experiments.sizes import TOY, size
from softmax_lab.data import parallel
from softmax_lab.studies.groups import Run
from softmax_lab.tasks.translation import Translator
from softmax_lab.tasks.translation.settings import TranslationSettings
from softmax_lab.training.trained import open_run

MEDIAN_LENGTH, SEEDS, RESAMPLES = 12, range(size(3, toy=1)), 10_000
SCALINGS = ("sqrt_d", "log_n")
CONTROL = f"entropy_invariant(base={MEDIAN_LENGTH + 1})"
"""ln n, scaled to equal `sqrt_d` at the median length. It tells growth with n from mere size."""
SHORT = {"data.max_train_length": MEDIAN_LENGTH, "data.min_test_length": MEDIAN_LENGTH + 1}
TOY_CORPUS = recording.RUNS / "toy_pairs"


def get_config() -> ConfigDict:
    toy = {"data.source": TOY_CORPUS, "model.width": 16, "model.layers": 1, "steps": 30}
    config = softmax_lab.load_config("translation", size({}, toy=toy))
    config.eval_every = config.checkpoint_every = config.steps
    return config


def get_sweep() -> list[dict[str, Any]]:
    grids: list[dict[str, Any]] = [
        {"attention.scaling": SCALINGS, "seed": SEEDS},
        {"attention.scaling": CONTROL},
    ]
    return [*grids, *(grid | SHORT | {"steps": size(300, toy=30)} for grid in grids)]


def write_toy_corpus() -> None:
    """Sentences on both sides of the median length, each its own translation."""
    TOY_CORPUS.mkdir(parents=True, exist_ok=True)
    for split, language in itertools.product(("train", "valid", "test"), ("en", "de")):
        text = "".join("a b " * pairs + "\n" for pairs in range(3, 10))
        (TOY_CORPUS / f"{split}.{language}").write_text(text)


def sentence_counts(run: Run) -> np.ndarray:
    """For each test sentence: its length, the reference's, n-grams matched and n-grams written."""
    saved, metric = open_run(run.path), BLEU(tokenize="none", force=True, effective_order=True)
    data = cast(TranslationSettings, saved.settings).data
    pairs = parallel.load(data).test
    found = Translator.from_run(saved).search([pair.source for pair in pairs])
    scores = (
        metric.sentence_score(" ".join(words), [" ".join(pair.target)])
        for words, pair in zip(found, pairs, strict=True)
    )
    return np.array([[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in scores], float)


def bleu(sums: np.ndarray) -> np.ndarray:
    """Corpus BLEU from sums of `sentence_counts`."""
    brevity = np.minimum(0, 1 - sums[..., 1] / sums[..., 0])
    return 100 * np.exp(brevity + np.log(sums[..., 2:6] / sums[..., 6:]).mean(-1))


def compare(runs: list[Run]) -> dict[str, Any]:
    """The paired bootstrap (Koehn, 2004) of the gain in mean BLEU, over test sentences."""
    by_setting = {(run.columns["attention.scaling"], run.seed): run for run in runs}
    ordered = [[by_setting[scaling, seed] for seed in SEEDS] for scaling in SCALINGS]
    counts = np.array([[sentence_counts(run) for run in seeds] for seeds in ordered])
    scores = [[run.summary["metrics"]["test/bleu"] for run in seeds] for seeds in ordered]
    np.testing.assert_allclose(bleu(counts.sum(2)), scores, atol=0.05)
    n = counts.shape[2]
    draws = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
    before, after = bleu(draws @ counts).mean(1)
    return dict(zip(SCALINGS, scores, strict=True)) | {
        "train_pairs": runs[0].summary["train_pairs"],
        "control": by_setting["entropy_invariant", 0].summary["metrics"]["test/bleu"],
        "test_pairs": n,
        "steps": runs[0].summary["step"],
        "length_ratio": counts[..., 0].sum((1, 2)) / counts[..., 1].sum((1, 2)),
        "gain": np.mean(scores[1]) - np.mean(scores[0]),
        "interval": np.quantile(after - before, [0.025, 0.975]),
    }


def publish(results: dict[str, Any]) -> None:
    header = ["Condition", *(f"`{s}`" for s in SCALINGS), "Gain", "Interval from", "To", "Control"]
    rows = [
        [
            label,
            *(f"{np.mean(found[scaling]):.1f}" for scaling in SCALINGS),
            *(f"{gain:+.1f}" for gain in (found["gain"], *found["interval"])),
            f"{found['control']:.1f}",
        ]
        for label, found in results.items()
    ]
    recording.publish_table("translation_log_n", header, rows)


def main() -> None:
    if TOY:
        write_toy_corpus()
    recording.sweep("translation", __file__, *sys.argv[1:])
    runs = recording.report("translation")
    results = {
        label: compare([run for run in runs if bool(run.columns["data.min_test_length"]) == short])
        for label, short in [("All lengths", False), ("Short to long", True)]
    }
    recording.save_results("translation_log_n", results)
    publish(results)


if __name__ == "__main__":
    main()
