"""Does ln n help translation from short sentences to long ones? Multi30k, trained to convergence.

python -m experiments.attention.translation_log_n   # further flags go to the sweep
"""

import itertools
import math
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
from softmax_lab.training.resuming import open_run

MEDIAN_LENGTH, SEEDS, RESAMPLES = 12, range(size(3, toy=1)), 10_000
STEPS = size(1500, toy=30)
QUERY_INIT = {"sqrt_d": 1.0, "log_n": round(1 / math.log(MEDIAN_LENGTH + 1), 2)}
"""By scaling. With these, both start with scores of one size at the median length."""
TOY_CORPUS = recording.RUNS / "toy_pairs"


def get_config() -> ConfigDict:
    short = {"data.max_train_length": MEDIAN_LENGTH, "data.min_test_length": MEDIAN_LENGTH + 1}
    overrides = short | {"model.dropout": 0.1, "steps": STEPS, "eval_every": STEPS // 10}
    toy = {"data.source": TOY_CORPUS, "model.width": 16, "model.layers": 1}
    return softmax_lab.load_config("translation", overrides | size({}, toy=toy))


def get_sweep() -> list[dict[str, Any]]:
    return [
        {"attention.scaling": scaling, "model.query_init": gain, "seed": seed}
        for seed in SEEDS
        for scaling, gain in QUERY_INIT.items()
    ]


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
    ordered = [[by_setting[scaling, seed] for seed in SEEDS] for scaling in QUERY_INIT]
    counts = np.array([[sentence_counts(run) for run in seeds] for seeds in ordered])
    scores = [[run.summary["metrics"]["test/bleu"] for run in seeds] for seeds in ordered]
    np.testing.assert_allclose(bleu(counts.sum(2)), scores, atol=0.05)
    n = counts.shape[2]
    draws = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
    before, after = bleu(draws @ counts).mean(1)
    results: dict[str, Any] = {"train_pairs": runs[0].summary["train_pairs"], "test_pairs": n}
    for scaling, seeds, bleus in zip(QUERY_INIT, ordered, scores, strict=True):
        curves = [recording.history(f"translation/{r.name}", "valid/perplexity") for r in seeds]
        results[scaling] = {
            "bleu": bleus,
            "perplexity": [run.summary["metrics"]["test/perplexity"] for run in seeds],
            "valid_perplexity_by_step": curves,
        }
    return results | {
        "gain": np.mean(scores[1]) - np.mean(scores[0]),
        "interval": np.quantile(after - before, [0.025, 0.975]),
    }


def main() -> None:
    if TOY:
        write_toy_corpus()
    recording.sweep("translation", __file__, *sys.argv[1:])
    results = compare(recording.report("translation"))
    recording.save_results("translation_log_n", results)
    rows = [
        [
            f"`{scaling}`, `query_init={gain}`",
            recording.listed(results[scaling]["perplexity"], ".1f"),
            recording.listed(results[scaling]["bleu"], ".1f"),
            f"{np.mean(results[scaling]['bleu']):.1f}",
        ]
        for scaling, gain in QUERY_INIT.items()
    ]
    gain = "{:z.1f} ({:+.1f} to {:+.1f})".format(results["gain"], *results["interval"])
    header = ["Scaling", "Test perplexity", "Test BLEU", "Mean BLEU"]
    recording.publish_table("translation_log_n", header, [*rows, ["Difference", "", "", gain]])


if __name__ == "__main__":
    main()
