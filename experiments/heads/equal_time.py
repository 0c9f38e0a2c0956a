"""Perplexity against seconds on a dictionary of over 100,000 words, with equal time for each head.

    python -m experiments.heads.equal_time /usr/share/dictd/gcide.dict.dz   # Debian's dict-gcide

Run nothing else meanwhile. The rate is constant, so every point of a curve is a fair place to
stop. A head first takes a few steps with frequent evaluations, which also measures its speed, and
is then resumed for as many steps as fill the time. The rate is the best of 0.005, 0.01 and 0.02 on
the validation split, for `sampled` and `adaptive` over a few hundred steps. `--rates` then tries
`full` itself at each rate.
"""

import argparse
import gzip
import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import softmax_lab
from experiments import recording
from experiments.sizes import size
from softmax_lab.training.run_folder import RunFolder, read_rows

STUDY, SECONDS, WIDTH = "equal_time", size(240, toy=0), size(128, toy=16)
STAGES = (0.2, 1.0)
"""The shares of the budget at which a head's speed is taken again, so that it ends on time."""
CORPUS = recording.RUNS / "gcide"
FIRST_STEPS = size({"full": 40, "adaptive": 600, "sampled": 600}, toy={"full": 4, "tree": 6})
RATES: tuple[float, ...] = size((0.005, 0.01, 0.02), toy=(0.01,))
TOY_DICTIONARY = "".join(f"Word{n % 99}, n. A kind of word{n % 7}. [PJC]\n\n" for n in range(1000))
VALID_PARAGRAPHS, TEST_PARAGRAPHS = 400, 400


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("language_model")
    config.data.source = str(CORPUS)
    config.data.min_count = 2
    config.model = f"lstm(width={WIDTH}, layers=1)"
    config.batch_size = 32
    config.context = 32
    config.optimizer = "lazy_adam"
    config.learning_rate = 0.01
    config.clip_norm = 1.0
    config.checkpoint_every = 10**6
    return config


def write_corpus(text: str) -> None:
    """A paragraph a line, without source tags and pronunciations, shuffled out of the alphabet."""
    text = re.sub(r"\[(1913 Webster|Webster 1913|WordNet|PJC|Century)[^]]*]|\\[^\\\n]*\\", "", text)
    lines = [line for part in re.split(r"\n\s*\n", text) if (line := " ".join(part.split()))]
    random.Random(0).shuffle(lines)
    held_out = VALID_PARAGRAPHS + TEST_PARAGRAPHS
    splits = lines[held_out:], lines[:VALID_PARAGRAPHS], lines[VALID_PARAGRAPHS:held_out]
    CORPUS.mkdir(parents=True, exist_ok=True)
    for name, split in zip(("train", "valid", "test"), splits, strict=True):
        (CORPUS / f"{name}.txt").write_text("\n".join(split) + "\n", "utf-8")


def read_curve(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's metrics that hold an evaluation."""
    return [row for row in read_rows(folder / "metrics.jsonl") if "valid/perplexity" in row]


def train(head: str) -> Path:
    """Trains a head until its time is up, and returns the run's folder."""
    folder = recording.RUNS / STUDY / f"head={head}"

    def seconds_at(steps: int, evaluations: int) -> float:
        """The training time up to a step, which is first reached if need be."""
        summary = RunFolder.at(folder).summary()
        if not summary or summary["step"] <= steps:  # A run that has finished there is left alone.
            every = -(-steps // evaluations)
            flags = {"steps": steps, "eval_every": every, "checkpoint_every": every}
            options = (f"--config.{key}={value}" for key, value in flags.items())
            recording.sweep(STUDY, __file__, f"--grid=head=({head},)", *options)
        return next(row["seconds"] for row in read_curve(folder) if row["step"] == steps)

    steps = FIRST_STEPS[head]
    spent = seconds_at(steps, evaluations=4 if head == "full" else 6)
    for share in STAGES:
        if (wanted := round(steps * share * SECONDS / spent)) > steps:
            steps, spent = wanted, seconds_at(wanted, evaluations=4)
    return folder


def result(folder: Path) -> dict[str, Any]:
    curve = read_curve(folder)
    summary = json.loads((folder / "summary.json").read_text())
    metrics = summary["metrics"]
    return {
        "spec": summary["variants"]["head"],
        "vocab_size": summary["vocab_size"],
        "steps": summary["step"],
        "seconds": [row["seconds"] for row in curve],
        "valid": [row["valid/perplexity"] for row in curve],
        "test": metrics["test/perplexity"],
        "tokens_per_second": metrics["train/tokens_per_second"],
    }


def seconds_to(goal: float, found: dict[str, Any]) -> float:
    """When the curve first reaches the goal, on a straight line in log time and log perplexity."""
    x, y = np.log(found["seconds"]), np.log(found["valid"])
    if not (reached := np.flatnonzero(y <= np.log(goal))).size:
        return np.inf
    around = [reached[0], max(0, reached[0] - 1)]
    return float(np.exp(np.interp(np.log(goal), y[around], x[around])))


def verdict(found: dict[str, Any], full: dict[str, Any]) -> str:
    at = seconds_to(full["valid"][-1], found)
    if found is full:
        return ""
    return f"in {at:.0f} s, {full['seconds'][-1] / at:.1f}× sooner" if at < np.inf else "never"


def check_rates(steps: int) -> None:
    """Whether another rate would have made `full` harder to beat."""
    config = {"head": "full", "steps": steps, "eval_every": steps}
    flags = (f"--config.{key}={value}" for key, value in config.items())
    recording.sweep(f"{STUDY}_rates", __file__, f"--grid=learning_rate={RATES}", *flags)
    valid = {
        recording.config(run)["learning_rate"]: run.summary["metrics"]["valid/perplexity"]
        for run in recording.report(f"{STUDY}_rates")
    }
    print(f"`full`'s validation perplexity after {steps} steps, by rate: {valid}")


def publish(results: dict[str, dict[str, Any]]) -> None:
    recording.save_results(STUDY, results)
    recording.publish_table(
        STUDY,
        [
            "Head",
            "Steps",
            "Tokens per second",
            "Seconds",
            "Valid",
            "Test",
            "Reaches `full`'s valid",
        ],
        [
            [
                f"`{head}`",
                f"{found['steps']:,}",
                f"{found['tokens_per_second']:,.0f}",
                f"{found['seconds'][-1]:.0f}",
                f"{found['valid'][-1]:.1f}",
                f"{found['test']:.1f}",
                verdict(found, results["full"]),
            ]
            for head, found in results.items()
        ],
    )

    figure, (panel,) = recording.panels(1, 1)
    figure.set_size_inches(7, 3.8)
    for head, found in results.items():
        panel.plot(found["seconds"], found["valid"], "o-", markersize=4, label=head)
    panel.axhline(results["full"]["valid"][-1], color="C0", linestyle=":")
    panel.set(xscale="log", xlabel="seconds of training", ylabel="validation perplexity")
    panel.set_title(f"An LSTM on a dictionary of {results['full']['vocab_size']:,} words")
    panel.xaxis.set_major_formatter("{x:g}")
    panel.legend()
    recording.save_figure(STUDY, figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dictionary", type=Path, nargs=size(None, toy="?"))
    parser.add_argument("--rates", action="store_true", help="also try `full` at other rates")
    arguments = parser.parse_args()
    path = arguments.dictionary
    write_corpus(gzip.decompress(path.read_bytes()).decode("cp1252") if path else TOY_DICTIONARY)
    results = {head: result(train(head)) for head in FIRST_STEPS}
    recording.report(STUDY)
    publish(results)
    if arguments.rates:
        check_rates(results["full"]["steps"])


if __name__ == "__main__":
    main()
