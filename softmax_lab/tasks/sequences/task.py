"""Synthetic tasks, trained on short inputs and tested on longer ones."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.models.probes import require_members
from softmax_lab.tasks.formal import length_generalization as shared
from softmax_lab.tasks.model_setup import build_model, model_variants
from softmax_lab.tasks.sequences import drawing
from softmax_lab.tasks.sequences.example import Example
from softmax_lab.tasks.sequences.generators import GENERATORS
from softmax_lab.tasks.sequences.networks import MODELS
from softmax_lab.tasks.settings import require_at_least
from softmax_lab.tasks.task import Evaluation, History, Params, Task

_SCORED_TOKENS = 4096
"""Examples are scored in batches of about this many tokens, which stay in a CPU's cache."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceSettings(shared.LengthSettings):
    """The keys of the task `sequences`.

    Attributes:
        generator: The call string of the function that draws an example.
        test_strings: The answers that are scored at each length, rounded up to whole examples.
            Where only a whole example counts, it is one answer.
        curve_factor: The test curve has the train length times each power of this number.
    """

    generator: str = "recall"
    model: str = "transformer"
    train_length: int = 32
    test_length: int = 512
    test_strings: int = 512
    curve_factor: int = 2
    replicas: int = 5
    learning_rate: float = 3e-3
    schedule: str = "cosine"
    log_every: int = 100
    eval_every: int = 5000
    checkpoint_every: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 2, "curve_factor")

    def curve_lengths(self) -> list[int]:
        """The train length, the test length, and the multiples that lie between."""
        lengths, length = {self.train_length, self.test_length}, self.train_length
        while (length := length * self.curve_factor) < self.test_length:
            lengths.add(length)
        return sorted(lengths)


def shapes_and_model(settings: SequenceSettings) -> tuple[dict[int, Example], Any]:
    """By length, the shapes of one test example; and the model that reads them."""
    lengths = settings.curve_lengths()
    shapes = drawing.checked_shapes(settings.generator, lengths, settings.train_length)
    short = shapes[settings.train_length]
    return shapes, build_model(
        MODELS,
        settings,
        check=require_members,
        vocab_size=short.vocab_size,
        classes=short.classes,
        longest=max(example.tokens.size for example in shapes.values()),
    )


def build(settings: SequenceSettings, history: History) -> Task:
    """Cross-entropy on each answer."""
    generator, lengths = settings.generator, settings.curve_lengths()
    shapes, module = shapes_and_model(settings)
    short = shapes[settings.train_length]
    guesses = short.targets.size if short.whole else 1

    def init(key: PRNGKeyArray) -> Params:
        blank = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape), leaf.dtype), short)
        return module.init(key, blank.tokens, blank.features, short.targets.size)["params"]

    def batch(_: Any, key: PRNGKeyArray, step: Array) -> Example:
        return drawing.draw(generator, key, settings.batch_size, settings.train_length, train=True)

    def loss_and_grad(_: Any, params: Params, carry: Any, batch: Example, key: Any) -> Any:
        def loss(params: Params) -> Array:
            nats, _ = _nats_and_mistakes(module, params, batch)
            return nats.sum() / jnp.maximum(_answers(batch), 1)

        return *jax.value_and_grad(loss)(params), carry

    draw = jax.jit(functools.partial(drawing.draw, generator), static_argnums=(1, 2))

    @functools.cache
    def held_out(split: str, length: int) -> Example:
        answers = 1 if short.whole else shapes[length].targets.size
        key = jax.random.key(shared.held_out_random(settings, split, length).randint(2**31))
        count, wanted = math.ceil(settings.test_strings / answers), settings.test_strings
        examples = draw(key, count, length)
        while (
            not short.whole and (asked := int(_answers(examples))) < wanted and count < 16 * wanted
        ):
            # The generator masks some of its targets.
            count = min(math.ceil(1.1 * count * wanted / max(asked, 1)), 16 * wanted)
            examples = draw(key, count, length)
        require(_answers(examples), f"{generator} asks for no answer at length {length}.")
        return examples

    def evaluate_one(params: Params, final: bool) -> Evaluation:
        scored = lengths if final else [settings.test_length]
        tests = {length: _score(module, params, held_out("test", length)) for length in scored}
        valid = held_out("valid", settings.train_length)
        scalars = shared.tagged("valid", _score(module, params, valid))
        scalars |= shared.tagged("test", tests[settings.test_length])
        inspected, images = shared.diagnose(module, params, *_leading(valid))
        curves = shared.by_length(tests if final else {})
        curves |= shared.attention_by_length(
            settings,
            module,
            params,
            lengths if final else (),
            lambda length, count: _leading(held_out("test", length), count, None),
        )
        return Evaluation(scalars | inspected, curves, images)

    tokens = settings.batch_size * short.tokens.size
    return Task(
        init=init,
        initial_params=shared.saved_start(settings, history, init),
        batch=batch,
        loss_and_grad=loss_and_grad,
        evaluate=lambda params, final: shared.over_replicas(
            functools.partial(evaluate_one, final=final), params
        ),
        tokens_per_step=settings.replicas * tokens,
        loss_weight=_answers,
        frozen=getattr(module, "frozen", ()),
        replicas=settings.replicas,
        steps_per_call=min(max(1, 10_000 // tokens), 10),
        variants=model_variants(MODELS, settings) | {"generator": GENERATORS.fill(generator)},
        facts={"vocab_size": short.vocab_size, shared.CHANCE: short.classes**-guesses},
    )


def _answers(examples: Example) -> Array:
    return (examples.targets >= 0).sum()


def _nats_and_mistakes(
    module: Any, params: Params, examples: Example
) -> tuple[Float[Array, "batch answers"], Array]:
    """Each answer's cross-entropy, and whether it is wrong. Both are 0 where none is asked for."""
    targets, wanted = examples.targets, (*examples.targets.shape, examples.classes)
    logits = module.apply({"params": params}, examples.tokens, examples.features, wanted[1])
    require(
        getattr(logits, "shape", None) == wanted,
        f"The model must return logits shaped [batch, answers, classes] = {wanted}, "
        f"not {jax.tree.map(jnp.shape, logits)}.",
    )
    logits, is_asked = logits.astype(jnp.float32), targets >= 0
    nats = optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, examples.classes))
    # A token or a target that is out of range must not pass for a valid one.
    is_valid = (examples.tokens < examples.vocab_size).all() & (targets < examples.classes).all()
    nats = jnp.where(is_valid, nats, jnp.nan)
    return jnp.where(is_asked, nats, 0), is_asked & (logits.argmax(-1) != targets)


@functools.partial(jax.jit, static_argnums=0)
def _score(module: Any, params: Params, examples: Example) -> shared.Scores:
    count, length = examples.tokens.shape
    # A divisor of the count leaves no remainder, for which the model would be compiled again.
    size = max(n for n in range(1, max(_SCORED_TOKENS // length, 1) + 1) if count % n == 0)
    batches = jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), examples)
    nats, mistakes = jax.lax.map(functools.partial(_nats_and_mistakes, module, params), batches)
    scores = {"accuracy": (_answers(examples) - mistakes.sum()) / _answers(examples)}
    if examples.whole:
        scores = {"accuracy": jnp.mean(~mistakes.any(-1)), "answer_accuracy": scores["accuracy"]}
    scores["bits"] = nats.sum() / _answers(examples) / math.log(2)
    return {name: jnp.where(jnp.isnan(nats).any(), jnp.nan, x) for name, x in scores.items()}


def _leading(
    examples: Example,
    count: int = shared.INSPECTED_STRINGS,
    length: int | None = shared.MAX_INSPECTED_LENGTH,
) -> tuple[Any, Any]:
    """The tokens and features of the first `count` examples, cut to `length`."""
    inputs = examples.tokens, examples.features
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:count, :length], inputs)
