"""Learning a language from labelled strings, drawn on the device or read from files."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.data import labelled
from softmax_lab.data.labelled import Examples, LabelledSettings
from softmax_lab.errors import require
from softmax_lab.formal import classifiers
from softmax_lab.formal.constructions import CONSTRUCTIONS
from softmax_lab.formal.languages import LANGUAGES
from softmax_lab.models.transformer import attention_report
from softmax_lab.tasks import length_generalization as shared
from softmax_lab.tasks.formal_models import MODELS, build_model
from softmax_lab.tasks.task import Evaluation, History, Params, Task

_INSPECTED_STRINGS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormalSettings(shared.LengthSettings):
    """The defaults are Chiang and Cholak's settings for FIRST, but for fewer steps."""

    model: str = "transformer"
    language: str = "first"
    data: LabelledSettings = dataclasses.field(default_factory=LabelledSettings)
    steps: int = 5000
    batch_size: int = 1
    learning_rate: float = 3e-4
    log_every: int = 500
    eval_every: int = 5000
    checkpoint_every: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        name, call, _ = self.init_from.partition("(")
        require(
            not (call and name in CONSTRUCTIONS.names()),
            "init_from names a run folder. To start from a construction, set "
            f"model={self.init_from!r}.",
        )
        if not self.data.source:
            require(self.data == LabelledSettings(), "data.* needs a file: set data.source.")
        for key in ("language", "train_length", "test_length", "test_strings"):
            require(
                not self.data.source or getattr(self, key) == getattr(FormalSettings, key),
                f"{key} does not apply to the strings of data.source. Leave it unset, as the "
                "config named first does.",
            )


class Strings(NamedTuple):
    """Where examples come from. `batch` gives `(symbols, lengths, labels)`."""

    batch: Callable[[Any, Any, Array], Any]
    constants: Any
    lengths: Collection[int]
    train_length: float
    valid: Examples
    test: Examples
    test_by_length: dict[int, Examples]
    facts: dict[str, Any]


def build(settings: FormalSettings, history: History) -> Task:
    """Binary cross-entropy on one logit for each string."""
    strings = _from_files(settings) if settings.data.source else _from_language(settings)
    module, init = build_model(settings, settings.data.symbols, strings.lengths)

    def loss_and_grad(_: Any, params: Params, carry: Any, batch: Any, key: Any) -> Any:
        symbols, lengths, labels = batch

        def loss(params: Params) -> Array:
            logits: Any = module.apply({"params": params}, symbols.astype(jnp.int32), lengths)
            return jax.nn.softplus(jnp.where(labels, -1, 1) * logits).mean()

        return *jax.value_and_grad(loss)(params), carry

    def evaluate_one(params: Params, final: bool) -> Evaluation:
        @functools.cache
        def score_at(length: int) -> shared.Scores:
            return _score(module, params, strings.test_by_length[length])

        is_drawn = not settings.data.source
        test = score_at(settings.test_length) if is_drawn else _score(module, params, strings.test)
        scalars = shared.tagged("valid", _score(module, params, strings.valid))
        inspected, images = _inspect(module, params, strings.valid)
        curves = shared.by_length({n: score_at(n) for n in strings.test_by_length if final})
        return Evaluation(scalars | shared.tagged("test", test) | inspected, curves, images)

    variants = {"model": MODELS.fill(settings.model), "language": LANGUAGES.fill(settings.language)}
    return Task(
        init=init,
        initial_params=shared.saved_start(settings, history, init),
        batch=strings.batch,
        loss_and_grad=loss_and_grad,
        evaluate=lambda params, final: shared.over_replicas(
            functools.partial(evaluate_one, final=final), params
        ),
        tokens_per_step=round(settings.replicas * settings.batch_size * strings.train_length),
        constants=strings.constants,
        replicas=settings.replicas,
        steps_per_call=max(1, 2000 // (settings.batch_size * math.ceil(strings.train_length + 1))),
        variants=variants | settings.attention.variants(),
        facts={"vocab_size": len(settings.data.symbols), **strings.facts},
    )


def _from_language(settings: FormalSettings) -> Strings:
    is_member = jax.vmap(LANGUAGES.bind(settings.language))
    shape = (settings.batch_size, settings.train_length)
    try:
        answer = jax.eval_shape(is_member, jax.ShapeDtypeStruct(shape, jnp.int32))
    except jax.errors.JAXTypeError:
        answer = None
    require(
        getattr(answer, "shape", None) == shape[:1],
        f"The language {settings.language} must turn one string's bits into one truth value, "
        "with jax.numpy operations and no Python `if` on the bits.",
    )

    def batch(_: Any, key: Any, step: Array) -> Any:
        bits = shared.random_bits(key, *shape)
        return bits, None, is_member(bits) != 0

    def held_out(split: str, length: int) -> Examples:
        bits = shared.held_out_bits(settings, split, length)
        return Examples(list(bits), np.asarray(jax.jit(is_member)(bits)) != 0)

    tests = {length: held_out("test", length) for length in shared.curve_lengths(settings)}
    valid = held_out("valid", settings.train_length)
    return Strings(batch, (), list(tests), shape[1], valid, tests[settings.test_length], tests, {})


def _from_files(settings: FormalSettings) -> Strings:
    train, valid, test = splits = labelled.load(settings.data, classifiers.MAX_LENGTH)
    symbols, train_lengths = train.padded()

    def batch(constants: Any, key: Any, step: Array) -> Any:
        chosen = jax.random.randint(key, (settings.batch_size,), 0, len(symbols))
        return jax.tree.map(lambda array: array[chosen], constants)

    # A point of the curve holds the test strings from half its length up.
    bins = np.array([1 << max(len(string) - 1, 0).bit_length() for string in test.strings])
    return Strings(
        batch,
        (symbols, train_lengths, train.labels),
        {len(string) for split in splits for string in split.strings},
        float(train_lengths.mean()),
        valid,
        test,
        {int(top): test.take(np.flatnonzero(bins == top)) for top in np.unique(bins)},
        {"data_checksum": labelled.checksum(splits)},
    )


def _score(module: Any, params: Params, examples: Examples) -> shared.Scores:
    logits = classifiers.logits(module, params, examples.strings)
    if np.isnan(logits).any():
        return {"accuracy": np.nan, "bits": np.nan}
    nats = np.logaddexp(0, np.where(examples.labels, -logits, logits))
    return {"accuracy": np.mean((logits > 0) == examples.labels), "bits": nats.mean() / math.log(2)}


def _inspect(module: Any, params: Params, examples: Examples) -> tuple[dict, dict]:
    if not isinstance(module, classifiers.Encoder):
        return {}, {}
    strings = [s[: shared.MAX_INSPECTED_LENGTH] for s in examples.strings[:_INSPECTED_STRINGS]]
    return _attention_report(module, params, *Examples(strings, examples.labels).padded())


@functools.partial(jax.jit, static_argnums=0)
def _attention_report(module: Any, params: Params, symbols: Array, lengths: Array) -> Any:
    _, sown = module.apply(
        {"params": params}, symbols.astype(jnp.int32), lengths, mutable="intermediates"
    )
    layers = sown["intermediates"]["transformer"]
    scalars, images = attention_report(layers, jnp.arange(symbols.shape[1] + 1) <= lengths[:, None])
    for layer, values in layers.items():
        (weights,) = values["attention"]["weights"]
        scalars[f"attention/{layer}/cls_to_first"] = weights[:, :, 0, 1:2].sum(-1).mean()
    return scalars, images
