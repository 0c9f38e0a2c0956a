"""What tasks share that train many seeds on short strings and test them on long ones."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.formal.classifiers import MAX_LENGTH
from softmax_lab.tasks.settings import Settings, require_at_least
from softmax_lab.tasks.task import Evaluation, History, Params

MAX_REPLICAS = 10_000
MAX_TEST_SYMBOLS = 10**8
INSPECTED_STRINGS = 8
MAX_INSPECTED_LENGTH = 255
"""Attention is pictured on no more of a string than this, since that builds every score."""
CHANCE = "chance_accuracy"
"""The entry of `summary.json` that holds the accuracy of uniform guesses."""
_INSPECTED_SCORES = 2**19
_MOST_INSPECT_LENGTH = 8192

Scores = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LengthSettings(Settings):
    """The keys of a task that is tested on longer inputs than it is trained on.

    Attributes:
        test_strings: The number of strings at each length that is scored.
        inspect_length: Attention's entropy and zeros are measured at the lengths up to this one.
    """

    memory_keys = ("replicas", "batch_size", "train_length", "test_length")

    train_length: int = 10
    test_length: int = 1000
    test_strings: int = 100
    replicas: int = 20
    inspect_length: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "train_length", "test_length", "test_strings", "replicas")
        longest = max(self.train_length, self.test_length)
        require(longest <= MAX_LENGTH, f"train_length and test_length are at most {MAX_LENGTH:,}.")
        require(
            0 <= self.inspect_length <= _MOST_INSPECT_LENGTH,
            f"inspect_length must be from 0 to {_MOST_INSPECT_LENGTH:,}: it builds every score.",
        )
        require(self.replicas <= MAX_REPLICAS, f"replicas is at most {MAX_REPLICAS:,}.")
        require(
            self.test_strings * longest <= MAX_TEST_SYMBOLS,
            f"test_strings times the length is at most {MAX_TEST_SYMBOLS:,}; lower test_strings.",
        )


def curve_lengths(settings: LengthSettings) -> list[int]:
    """The train length, the test length, and those of 1, 3, 10, 30, … that lie between."""
    low, high = sorted((settings.train_length, settings.test_length))
    ladder = (digit * 10**power for power in range(6) for digit in (1, 3))
    return sorted({low, high, *(length for length in ladder if low < length < high)})


def random_bits(key: PRNGKeyArray, count: int, length: int) -> Integer[Array, "count length"]:
    """Uniform strings. `bernoulli` would spend a word on each bit, and a tenth of a step."""
    words = jax.random.bits(key, (count, -(-length // 32), 1), jnp.uint32)
    bits = words >> jnp.arange(32, dtype=jnp.uint32) & 1
    return bits.reshape(count, -1)[:, :length].astype(jnp.int32)


def held_out_random(settings: Settings, split: str, length: int) -> np.random.RandomState:
    """For "valid" or "test": alike in all runs of one seed, so that comparisons are paired."""
    return np.random.RandomState([settings.seed, ("valid", "test").index(split), length])


def held_out_bits(settings: LengthSettings, split: str, length: int) -> np.ndarray:
    """A split's uniform strings of one length."""
    shape = (settings.test_strings, length)
    return held_out_random(settings, split, length).randint(0, 2, shape, np.int32)


def over_replicas(evaluate_one: Callable[[Params], Evaluation], params: Params) -> Evaluation:
    """Evaluates each replica in turn. Images and texts are the first replica's."""
    params = jax.device_get(params)
    with jax.set_mesh(None):  # Within the training mesh, every device would repeat the work.
        results = [
            evaluate_one(jax.tree.map(operator.itemgetter(index), params))
            for index in range(len(jax.tree.leaves(params)[0]))
        ]
    numbers = jax.device_get([(result.scalars, result.curves) for result in results])
    scalars, curves = jax.tree.map(lambda *values: np.array(values, np.float64), *numbers)
    return Evaluation(scalars, curves, jax.device_get(results[0].images), results[0].texts)


def first_replica(params: Params) -> Params:
    """The weights of a run's first replica."""
    return jax.device_put(jax.tree.map(operator.itemgetter(0), params))


def diagnose(module: Any, params: Params, *inputs: Any) -> tuple[dict, dict]:
    """The scalars and images of a model that has a `diagnose(params, *inputs)`."""
    return _diagnose(module, params, *inputs) if hasattr(module, "diagnose") else ({}, {})


@functools.partial(jax.jit, static_argnums=0)
def _diagnose(module: Any, params: Params, *inputs: Any) -> Any:
    return module.diagnose(params, *inputs)


def attention_by_length(
    settings: LengthSettings,
    module: Any,
    params: Params,
    lengths: Iterable[int],
    inputs_at: Callable[[int, int], tuple[Any, ...]],
) -> dict[str, dict[int, Any]]:
    """Curves of each layer's entropy and share of zero weights, up to `inspect_length`.

    `inputs_at(length, count)` gives that many examples, as the arguments of `module.diagnose`.
    """
    curves: dict[str, dict[int, Any]] = {}
    for length in lengths if hasattr(module, "diagnose") else ():
        if length <= settings.inspect_length:
            count = min(max(_INSPECTED_SCORES // length**2, 1), INSPECTED_STRINGS)
            for tag, value in _spread(module, params, *inputs_at(length, count)).items():
                curves.setdefault(f"{tag}_by_length", {})[length] = value
    return curves


@functools.partial(jax.jit, static_argnums=0)
def _spread(module: Any, params: Params, *inputs: Any) -> dict[str, Array]:
    """Only these scalars, so that the compiler drops the work for the others."""
    scalars, _ = module.diagnose(params, *inputs)
    return {tag: x for tag, x in scalars.items() if tag.endswith(("entropy", "zero_share"))}


def by_length(scores: Mapping[int, Scores]) -> dict[str, dict[int, Any]]:
    """A curve for each score."""
    names = next(iter(scores.values()), {})
    return {f"test/{name}_by_length": {n: at[name] for n, at in scores.items()} for name in names}


def tagged(split: str, scores: Scores) -> dict[str, Any]:
    """The scores as metrics of a split."""
    return {f"{split}/{name}": value for name, value in scores.items()}


def saved_start(
    settings: LengthSettings, history: History, init: Callable[[Any], Params]
) -> Params | None:
    """The weights of the run that `init_from` names: each replica's own, or one run's for all."""
    if not settings.init_from or history.resumed:
        return None
    saved, wanted = history.open_run(settings.init_from), jax.eval_shape(init, jax.random.key(0))
    require(
        isinstance(saved.settings, LengthSettings)
        and jax.tree.map(lambda leaf: leaf.shape[1:], saved.params)
        == jax.tree.map(lambda leaf: leaf.shape, wanted),
        f"The weights in {settings.init_from} do not fit: it ran the task {saved.settings.task} "
        f"with model={saved.settings.model!r} and {saved.settings.attention}. Use the same.",
    )
    count = len(jax.tree.leaves(saved.params)[0])
    require(
        count in (1, settings.replicas),
        f"{settings.init_from} has {count} replicas; set replicas={count} to go on from them.",
    )
    return jax.tree.map(lambda leaf: leaf.repeat(settings.replicas // count, 0), saved.params)
