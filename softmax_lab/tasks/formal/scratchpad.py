"""Learning PARITY with a scratchpad, on strings of 1 to `train_length` bits."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.attention.positions import PositionScheme
from softmax_lab.errors import require
from softmax_lab.formal import scratchpad
from softmax_lab.formal.scratchpad import PositionIds, Writer
from softmax_lab.models import CONTEXT
from softmax_lab.models.architecture import Architecture, with_options
from softmax_lab.models.probes import require_members
from softmax_lab.tasks.formal import length_generalization as shared
from softmax_lab.tasks.model_setup import build_model, model_variants
from softmax_lab.tasks.settings import AttentionSettings
from softmax_lab.tasks.task import Evaluation, History, Params, Task
from softmax_lab.variants import Registry

_DECODED_BITS = 4000
"""Strings are decoded in batches of about this many bits, which bounds the cache."""


# A window would count the padding between a string and its scratchpad.
@with_options(
    width=64,
    layers=1,
    heads=1,
    positions="learnt",
    causal=True,
    omit=["dropout", "window", "scale_embeddings"],
    uses=["max_positions"],
)
def transformer(architecture: Architecture, *, position_ids: PositionIds = "random") -> Writer:
    """A causal transformer with `max_positions` position ids, which bound the length."""
    if position_ids != "random" and architecture.position_scheme == PositionScheme():
        message = f"position_ids has no effect: positions={architecture.positions} reads none."
        warnings.warn(message, stacklevel=2)
    return Writer(architecture)


MODELS: Registry[Writer] = Registry(
    "model", {"transformer": transformer}, context=(*CONTEXT, "position_ids")
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScratchpadSettings(shared.LengthSettings):
    """For `position_ids`, see `formal.scratchpad.draw_ids`."""

    model: str = "transformer"
    position_ids: PositionIds = "random"
    attention: AttentionSettings = dataclasses.field(
        default_factory=lambda: AttentionSettings(scaling="cosine(gain=1, log_n=True)")
    )
    train_length: int = 20
    test_length: int = 200
    replicas: int = 3
    steps: int = 3000
    optimizer: str = "adamw"
    learning_rate: float = 3e-3
    schedule: str = "cosine"
    log_every: int = 100
    eval_every: int = 3000
    checkpoint_every: int = 1000


def writer_of(settings: ScratchpadSettings) -> Writer:
    """The model that the settings name."""
    return build_model(MODELS, settings, check=_check, position_ids=settings.position_ids)


def build(settings: ScratchpadSettings, history: History) -> Task:
    """Cross-entropy on the scratchpad in training, and greedy decoding in evaluation."""
    kind, width = settings.position_ids, settings.train_length
    writer = writer_of(settings)
    needed = scratchpad.ids_needed(kind, max(width, settings.test_length))
    require(
        needed <= writer.max_positions,
        f"These lengths need {needed} position ids: set model.max_positions={needed} or more.",
    )

    def init(key: Any) -> Params:
        return writer.init(key, *jnp.zeros((2, 1, 1), jnp.int32))["params"]

    def batch(_: Any, key: Any, step: Array) -> Any:
        bits_key, length_key, ids_key = jax.random.split(key, 3)
        lengths = jax.random.randint(length_key, (settings.batch_size,), 1, width + 1)
        return (
            shared.random_bits(bits_key, settings.batch_size, width),
            scratchpad.draw_ids(ids_key, kind, lengths, width, writer.max_positions),
            jnp.arange(width) < lengths[:, None],
        )

    def loss_and_grad(_: Any, params: Params, carry: Any, batch: Any, key: Any) -> Any:
        def loss(params: Params) -> Array:
            return scratchpad.cross_entropy(writer, params, *batch).sum() / batch[2].sum()

        return *jax.value_and_grad(loss)(params), carry

    @functools.cache
    def held_out(split: str, length: int) -> tuple[Any, Array]:
        bits = shared.held_out_bits(settings, split, length)
        key = jax.random.key(shared.held_out_random(settings, split, length).randint(2**31))
        lengths = jnp.full(len(bits), length)
        return bits, _draw_ids(key, kind, lengths, length, writer.max_positions)

    def examples(split: str, length: int, count: int) -> tuple[Array, Array]:
        bits, ids = held_out(split, length)
        return scratchpad.worked_example(bits[:count]), ids[:count]

    def evaluate_one(params: Params, final: bool) -> Evaluation:
        lengths = shared.curve_lengths(settings) if final else [settings.test_length]
        tests = {length: _score(writer, params, *held_out("test", length)) for length in lengths}
        valid = _score(writer, params, *held_out("valid", width))
        short = min(width, shared.MAX_INSPECTED_LENGTH // 2)
        pictured = examples("valid", short, shared.INSPECTED_STRINGS)
        inspected, images = shared.diagnose(writer, params, *pictured)
        scalars = shared.tagged("valid", valid) | shared.tagged("test", tests[settings.test_length])
        if not final:
            return Evaluation(scalars | inspected, images=images)
        curves = shared.by_length(tests) | shared.attention_by_length(
            settings, writer, params, lengths, functools.partial(examples, "test")
        )
        return Evaluation(scalars | inspected, curves, images)

    return Task(
        init=init,
        initial_params=shared.saved_start(settings, history, init),
        batch=batch,
        loss_and_grad=loss_and_grad,
        evaluate=lambda params, final: shared.over_replicas(
            functools.partial(evaluate_one, final=final), params
        ),
        tokens_per_step=settings.replicas * settings.batch_size * (width + 1),
        replicas=settings.replicas,
        loss_weight=lambda batch: batch[2].sum(),
        steps_per_call=10,
        variants=model_variants(MODELS, settings),
        facts={"vocab_size": scratchpad.ODD + 1},
    )


def _check(writer: Any) -> None:
    require_members(writer, "max_positions", "empty_cache")


_draw_ids = jax.jit(scratchpad.draw_ids, static_argnums=(1, 3, 4))


@functools.partial(jax.jit, static_argnums=0)
def _score(writer: Writer, params: Params, bits: Array, ids: Array) -> shared.Scores:
    def score(string: tuple[Array, Array]) -> shared.Scores:
        bits, ids = string[0][None], string[1][None]
        right = scratchpad.decode(writer, params, bits, ids) == scratchpad.running_parity(bits)
        nats = scratchpad.cross_entropy(writer, params, bits, ids, jnp.ones(bits.shape, bool)).sum()
        scores = {
            "accuracy": right.all(),
            "answer_accuracy": right[0, -1],
            "bits": nats / math.log(2),
        }
        return {name: jnp.where(jnp.isnan(nats), jnp.nan, value) for name, value in scores.items()}

    count, length = bits.shape
    # A divisor of the count leaves no remainder, for which the decoder would be compiled again.
    size = max(n for n in range(1, max(_DECODED_BITS // length, 1) + 1) if count % n == 0)
    return jax.tree.map(jnp.mean, jax.lax.map(score, (bits, ids), batch_size=size))
