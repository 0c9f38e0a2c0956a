"""A transformer language model, trained at one context and scored at up to eight times that.

python -m experiments.attention.length_extrapolation   # further flags go to the sweep
"""

import dataclasses
import sys
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict

import softmax_lab
from experiments import recording
from experiments.sizes import size
from softmax_lab.data import sources
from softmax_lab.studies.groups import Run
from softmax_lab.tasks.language_model import LanguageModel
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.training.trained import open_run

CONTEXT = 32
CONTEXTS = [CONTEXT * factor for factor in size([1, 2, 4, 8], toy=[2])]
SCALINGS = size(
    ["sqrt_d", "log_n", f"entropy_invariant(base={CONTEXT})", "ssmax", "cosine"], toy=["sqrt_d"]
)
SEEDS = size([0, 1, 2], toy=[0])
POSITIONS = ["rotary", "none"]
"""Without positions, a longer context changes only n: it holds no distance that is new."""


def get_config() -> ConfigDict:
    overrides = {"context": CONTEXT, "batch_size": 32, "steps": 1000, "data.min_count": 3}
    overrides |= {"eval_every": 1000} | recording.TOY_LANGUAGE_MODEL
    return softmax_lab.load_config("lm_transformer", overrides)


def get_sweep() -> dict[str, Any]:
    return {"seed": SEEDS, "model.positions": POSITIONS, "attention.scaling": SCALINGS}


def perplexities(run: Run, scaling: str | None = None) -> dict[int, float]:
    """The test split in windows of each context, if need be under another scaling."""
    saved = open_run(run.path)
    if scaling:
        attention = dataclasses.replace(saved.settings.attention, scaling=scaling)
        settings = dataclasses.replace(saved.settings, attention=attention)
        saved = dataclasses.replace(saved, settings=settings)
    model, data = LanguageModel.from_run(saved), cast(LanguageModelSettings, saved.settings).data
    tokens = sources.load(data).test
    return {context: model.surprisal(tokens, context).perplexity() for context in CONTEXTS}


def compare(runs: list[Run]) -> dict[str, dict[int, list[float]]]:
    """For each scaling and context, each seed's perplexity."""

    def seeds(trained_with: str, scored_with: str | None = None) -> dict[int, list[float]]:
        found = {
            config["seed"]: perplexities(run, scored_with)
            for run in runs
            if (config := recording.config(run))["attention"]["scaling"] == trained_with
        }
        return {context: [found[seed][context] for seed in SEEDS] for context in CONTEXTS}

    results = {scaling: seeds(scaling) for scaling in SCALINGS}
    # Within the training context this is sqrt_d, so it needs no run of its own.
    clipped = f"clipped_log_n(train_length={CONTEXT})"
    return results | {clipped: seeds("sqrt_d", clipped)}


def main() -> None:
    recording.sweep("length_extrapolation", __file__, *sys.argv[1:])
    runs = recording.report("length_extrapolation")
    results = {
        kind: compare([run for run in runs if run.columns["model.positions"] == kind])
        for kind in POSITIONS
    }
    recording.save_results("length_extrapolation", results)
    publish(results)


def publish(results: dict[str, Any]) -> None:
    recording.publish_table(
        "length_extrapolation",
        ["Positions", "Scaling", *(f"Context {n}" for n in CONTEXTS), "Widest range of seeds"],
        [
            [
                *(f"`{kind}`", f"`{scaling}`"),
                *(f"{np.mean(seeds):.1f}" for seeds in found.values()),
                f"{max(np.ptp(seeds) for seeds in found.values()):.1f}",
            ]
            for kind, curves in results.items()
            for scaling, found in curves.items()
        ],
    )

    figure, axes = recording.panels(1, len(POSITIONS))
    figure.set_size_inches(9, 3.6)
    for panel, (kind, curves) in zip(axes, results.items(), strict=True):
        for scaling, found in curves.items():
            values = np.array(list(found.values()))
            panel.plot(CONTEXTS, values.mean(1), "o-", label=scaling)
            panel.fill_between(CONTEXTS, values.min(1), values.max(1), alpha=0.12)
        panel.set(xscale="log", xlabel=f"context (trained at {CONTEXT})", title=f"positions={kind}")
        panel.set_xticks(CONTEXTS, map(str, CONTEXTS))
        panel.minorticks_off()
    axes[0].set_ylabel("test perplexity: mean and range of seeds")
    axes[0].legend(fontsize=8)
    recording.save_figure("length_extrapolation", figure)


if __name__ == "__main__":
    main()
