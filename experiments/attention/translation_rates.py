"""Does ln n help translation once each scaling has its own learning rate? Two corpora.

python -m experiments.attention.translation_rates [--multi30k=FOLDER] [--iwslt=FOLDER]
"""

import argparse
import dataclasses
import itertools
import json
from typing import Any

import numpy as np

from experiments import recording
from experiments.attention.translation_log_n import SCALINGS, TOY_CORPUS, write_toy_corpus
from experiments.sizes import TOY, size
from softmax_lab.data import parallel
from softmax_lab.data.parallel import Pair
from softmax_lab.tasks.translation import Translator, inference
from softmax_lab.training.trained import open_run

SEEDS, FIRST_RATE, MOST_RATES = range(size(3, toy=1)), 0.016, size(6, toy=2)
LONGEST = 63
"""With its `<eos>`, such a sentence fills a row of the batch."""
IWSLT_PAIRS = 9997
"""The pairs in the first 10,000 lines of IWSLT's training set, of which three are empty."""
SMALL = {
    "model": f"transformer({size('width=48, layers=2', toy='width=8, layers=1')}, heads=2)",
    "model.ffn_width": 96,
    "data.max_vocab": 2000,
    "batch_size": 8,
    "beam_size": 1,
    "devices": 1,
}


@dataclasses.dataclass(frozen=True)
class Condition:
    """With a `median`, training has no longer sentences, and scoring has only longer sources."""

    corpus: str
    language: str
    most_pairs: int
    steps: int
    median: int = 0

    @property
    def name(self) -> str:
        return f"{self.corpus}_{'short' if self.median else 'all'}"


CONDITIONS = {
    "Multi30k, all lengths": Condition("multi30k", "de", most_pairs=29_000, steps=600),
    "IWSLT, short to long": Condition("iwslt", "vi", IWSLT_PAIRS, steps=300, median=20),
}


def prepare(condition: Condition, source: str) -> dict[str, list[Pair]]:
    """Writes the folder that the runs read, and returns the pairs that they are scored on.

    A run ends by translating its validation and test sets, which would take longer than training
    it. So the folder holds out a single pair, and `scores` translates for the chosen rates only.
    """
    settings = parallel.ParallelSettings(
        source=source,
        target_language=size(condition.language, toy="de"),
        tokenizer="whitespace",
        max_train_length=parallel.MAX_SENTENCE,
    )
    corpus, folder = parallel.load(settings), recording.RUNS / "translation_rates" / condition.name
    longest = condition.median or LONGEST
    train = [p for p in corpus.train[: condition.most_pairs] if max(map(len, p)) <= longest]
    folder.mkdir(parents=True, exist_ok=True)
    for split, pairs in {"train": train, "valid": train[:1], "test": train[:1]}.items():
        for language, side in zip(("en", "xx"), zip(*pairs, strict=True), strict=True):
            text = "".join(" ".join(words) + "\n" for words in side)
            (folder / f"{split}.{language}").write_text(text, "utf-8")

    def is_scored(pair: Pair) -> bool:
        is_long = len(pair.source) > size(condition.median, toy=0)
        return is_long and all(1 <= len(side) <= LONGEST for side in pair)

    valid, test = (list(filter(is_scored, pairs)) for pairs in (corpus.valid, corpus.test))
    return {"train": train, "valid": valid, "test": test}


def scores(
    condition: Condition, pairs: dict[str, list[Pair]], split: str, **point: Any
) -> dict[str, float]:
    """A split's perplexity in the run with this `scaling`, `rate` and `seed`; and test BLEU."""
    name = "translation_rates/{}_{scaling}_{rate:g}_{seed}".format(condition.name, **point)
    kept = recording.RUNS / name / f"{split}_scores.json"
    if not kept.exists():
        steps = size(condition.steps, toy=2)
        overrides = SMALL | dict.fromkeys(("steps", "eval_every", "checkpoint_every"), steps)
        overrides |= {"data.source": kept.parents[1] / condition.name, "data.target_language": "xx"}
        overrides |= {"attention.scaling": point["scaling"], "learning_rate": point["rate"]}
        recording.train(name, "translation", overrides | {"seed": point["seed"]})
        model = Translator.from_run(open_run(recording.RUNS / name))
        found = {"perplexity": model.perplexity(pairs[split])[0]}
        if split == "test":
            sources, references = zip(*pairs[split], strict=True)
            found["bleu"] = inference.bleu(model.search(sources), references)
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def tune(condition: Condition, pairs: dict[str, list[Pair]], scaling: str) -> dict[float, float]:
    """Seed 0's validation perplexity by rate. Rates halve and double until the best is inside."""
    tried: dict[float, float] = {}
    rates = [FIRST_RATE]
    while rates and len(tried) < MOST_RATES:
        found = scores(condition, pairs, "valid", scaling=scaling, rate=rates[0], seed=0)
        tried[rates[0]] = found["perplexity"]
        best = min(tried, key=tried.__getitem__)
        rates = [rate for rate in (best / 2, best * 2) if rate not in tried]
    return dict(sorted(tried.items()))


def study(condition: Condition, source: str) -> dict[str, Any]:
    """Each scaling's tuning, and every seed's test scores at its best rate."""
    pairs = prepare(condition, source)
    results: dict[str, Any] = {f"{split}_pairs": len(own) for split, own in pairs.items()}
    for scaling in SCALINGS:
        tried = tune(condition, pairs, scaling)
        rate = min(tried, key=tried.__getitem__)
        seeds = [
            scores(condition, pairs, "test", scaling=scaling, rate=rate, seed=s) for s in SEEDS
        ]
        results[scaling] = {"valid_perplexity_by_rate": tried, "rate": rate}
        results[scaling] |= {metric: [seed[metric] for seed in seeds] for metric in seeds[0]}
    return results


def publish(results: dict[str, Any]) -> None:
    header = ["Condition", "Scaling", "Best rate", "Perplexity", "BLEU", "Worst seed", "Best seed"]
    rows = []
    for (label, found), scaling in itertools.product(results.items(), SCALINGS):
        own = found[scaling]
        figures = np.mean(own["perplexity"]), *(pick(own["bleu"]) for pick in (np.mean, min, max))
        rows.append([label, f"`{scaling}`", f"{own['rate']:g}", *(f"{x:.1f}" for x in figures)])
    recording.publish_table("translation_rates", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi30k", default=size("multi30k", toy=str(TOY_CORPUS)))
    parser.add_argument("--iwslt", default=size("iwslt15-en-vi", toy=str(TOY_CORPUS)))
    sources, conditions = vars(parser.parse_args()), list(CONDITIONS.items())
    if TOY:
        write_toy_corpus()
    results = {}
    for label, condition in size(conditions, toy=conditions[-1:]):
        results[label] = study(condition, sources[condition.corpus])
        recording.save_results("translation_rates", results)
    publish(results)


if __name__ == "__main__":
    main()
