"""What prediction.py times: heads trained on synthetic text, and pretrained models' vectors."""

import bz2
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import softmax_lab
from experiments import recording
from experiments.sizes import TOY, size
from softmax_lab import heads, optim
from softmax_lab.data import sources
from softmax_lab.studies.head_timing import train_step

FOLDER = recording.RUNS / "prediction"
WORDS, DIM = size((10**6, 128), toy=(2000, 16))
CONTEXTS, FAVOURITES = 128, 20
STEPS, TOKENS = size((20, 4096), toy=(2, 64))
MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M"}
FEW_CANDIDATES = 128
WINDOW = 256
"""The pretrained models read their text in windows of this many tokens."""


class Text(NamedTuple):
    """After each context comes a word by Zipf's law or, as often, one of its own favourites.

    The favourites are drawn from Zipf's law too, so many of them are rare words.
    """

    counts: np.ndarray
    contexts: np.ndarray
    favourites: np.ndarray

    @classmethod
    def make(cls) -> "Text":
        rng, zipf = np.random.default_rng(0), 1 / np.arange(1, WORDS + 1)
        counts = rng.permutation(zipf / zipf.sum())
        contexts = rng.standard_normal((CONTEXTS, DIM), np.float32)
        return cls(counts, contexts, rng.choice(WORDS, (CONTEXTS, FAVOURITES), p=counts))

    def batch(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng, zipf = np.random.default_rng([1, seed]), 1 / np.arange(1, FAVOURITES + 1)
        which = rng.integers(CONTEXTS, size=TOKENS)
        own = self.favourites[which, rng.choice(FAVOURITES, TOKENS, p=zipf / zipf.sum())]
        targets = np.where(rng.random(TOKENS) < 0.5, own, rng.choice(WORDS, TOKENS, p=self.counts))
        return self.contexts[which], targets.astype(np.int32)

    def loss(self, head: heads.Head, params: Any) -> float:
        """The cross-entropy on a batch that training does not see."""
        hidden, targets = self.batch(STEPS)
        return -float(head.log_prob(params, hidden[:1024], targets[:1024]).mean())


def trained(name: str, text: Text) -> Any:
    """The parameters of this head after training on the text."""
    if not (path := FOLDER / f"{name}.npz").exists():
        head, key = heads.make(name, counts=text.counts, dim=DIM), jax.random.key(0)
        optimizer, params = optim.lazy_adam(0.005), head.init(key)
        step, carried = train_step(optimizer), (params, optimizer.init(params), key)
        for seed in range(STEPS):
            loss, _, carried = step(head, carried, *text.batch(seed))
            print(f"{name}: step {seed + 1}, loss {loss:.2f}", flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        softmax_lab.save_head(path, head, carried[0])
    return softmax_lab.load_head(path)[1]


class Pretrained(NamedTuple):
    """A model's table, and its hidden states on two kinds of text."""

    table: Any
    typical: Any
    """From State of the Union speeches, to make the index."""
    held_out: Any
    """From WikiText-2's test set and, for a third, from Multi30k's German one."""


@functools.cache
def pretrained(name: str) -> Pretrained:
    """A toy run has random numbers in the model's place, and downloads nothing."""

    def compute() -> list[Any]:
        if TOY:
            return list(np.random.default_rng(0).standard_normal((3, 1200, 48), np.float32))
        model = softmax_lab.load_model(MODELS[name])

        def hidden(text: str, windows: int) -> np.ndarray:
            """From windows that are spread evenly over the text."""
            starts = np.linspace(0, len(text) - 10 * WINDOW, windows, dtype=int)
            ids = np.array([model.encode(text[i : i + 10 * WINDOW])[:WINDOW] for i in starts])
            vectors = [model.hidden(some) for some in np.split(ids, windows // 4)]
            return np.concatenate(vectors).reshape(windows * WINDOW, -1)

        speeches = bz2.decompress((sources.locate("sotu") / "train.txt.bz2").read_bytes()).decode()
        wiki = (sources.locate("wikitext-2") / "test.txt").read_text("utf-8")
        german = (sources.locate("multi30k") / "test_2016_flickr.lc.norm.tok.de").read_text("utf-8")
        held_out = np.concatenate([hidden(wiki, 16), hidden(german, 8)])
        return [model.head_params["embedding"], hidden(speeches, 16), held_out]

    return Pretrained(*jax.device_put(_kept(name, compute)))


def indexes(name: str) -> list[tuple[heads.Shortlist, list[float]]]:
    """The default index and one with few candidates, each with its agreement.

    That is how often it keeps the best word, and what share of the best ten it keeps.
    """
    table, typical, held_out = pretrained(name)
    default = heads.shortlist(table, typical)
    both = [default, dataclasses.replace(default, candidates=FEW_CANDIDATES)]

    def compute() -> list[Any]:
        head = heads.make("full", counts=np.ones(len(table)), dim=table.shape[1])
        exact = head.top_k({"embedding": table}, held_out, 10)[1]
        return [exact, *(index.top_k(table, held_out, 10)[1] for index in both)]

    exact, *found = _kept(f"{name}_best_words", compute)
    kept = [(exact[:, :, None] == ids[:, None]).any(axis=2) for ids in found]
    return [(index, [x[:, 0].mean(), x.mean()]) for index, x in zip(both, kept, strict=True)]


def _kept(name: str, compute: Callable[[], list[Any]]) -> list[np.ndarray]:
    """The arrays of an earlier run, if there was one."""
    if not (path := FOLDER / f"{name}.npz").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez(partial := path.with_suffix(".partial.npz"), *compute())
        partial.replace(path)
    with np.load(path) as arrays:
        return list(arrays.values())
