"""Learning a language from labelled strings, drawn on the device or read from files."""

import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.data.labelled import Examples
from softmax_lab.formal import classifiers
from softmax_lab.formal.languages import LANGUAGES
from softmax_lab.tasks.formal import classifier_models
from softmax_lab.tasks.formal import length_generalization as shared
from softmax_lab.tasks.formal.settings import FormalSettings
from softmax_lab.tasks.formal.strings import Strings, from_files, from_language
from softmax_lab.tasks.model_setup import build_model, model_variants
from softmax_lab.tasks.task import Evaluation, History, Params, Task


def strings_and_model(settings: FormalSettings) -> tuple[Strings, Any]:
    """The examples that the settings describe, and the classifier that reads them."""
    strings = from_files(settings) if settings.data.source else from_language(settings)
    check = functools.partial(
        classifier_models.check,
        alphabet=strings.alphabet,
        length=_short_length(strings),
        padded=strings.padded,
    )
    context = {"alphabet": strings.alphabet, "lengths": strings.lengths}
    return strings, build_model(classifier_models.MODELS, settings, check=check, **context)


def build(settings: FormalSettings, history: History) -> Task:
    """Binary cross-entropy on one logit for each string."""
    strings, module = strings_and_model(settings)
    training = {"train": True} if "train" in inspect.signature(module.__call__).parameters else {}

    def init(key: Any) -> Params:
        return classifier_models.init(module, key, _short_length(strings))["params"]

    def loss_and_grad(_: Any, params: Params, carry: Any, batch: Any, key: Any) -> Any:
        symbols, lengths, labels = batch

        def loss(params: Params) -> Array:
            options = {"rngs": {"dropout": key}, **training}
            logits = classifiers.apply(module, params, symbols, lengths, **options)
            return jax.nn.softplus(jnp.where(labels, -1, 1) * logits).mean()

        return *jax.value_and_grad(loss)(params), carry

    def evaluate_one(params: Params, final: bool) -> Evaluation:
        splits = {prefix: examples() for prefix, examples in strings.held_out.items()}
        curve = strings.curve() if final else {}
        scores = _scores(module, params, splits | curve)
        scalars = {f"{at}{name}": value for at in splits for name, value in scores[at].items()}
        inspected, images = shared.diagnose(module, params, *_leading(splits["valid/"]))
        curves = shared.by_length({length: scores[length] for length in curve})
        curves |= shared.attention_by_length(
            settings, module, params, curve, lambda n, count: _leading(curve[n], count, n)
        )
        return Evaluation(scalars | inspected, curves, images)

    variants = model_variants(classifier_models.MODELS, settings)
    variants |= {"language": LANGUAGES.fill(settings.language)}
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
        facts={
            "vocab_size": len(strings.alphabet),
            "alphabet": list(strings.alphabet),
            shared.CHANCE: 0.5,
            **strings.facts,
        },
    )


def _short_length(strings: Strings) -> int:
    return max(strings.lengths[0], strings.padded)


def _scores(module: Any, params: Params, sets: dict[Any, Examples]) -> dict[Any, shared.Scores]:
    """Each set's scores. The curve shares its strings with the test set, and each is read once."""
    known: dict[bytes, float] = {}
    scores = {}
    for name, examples in sets.items():
        keys = [string.tobytes() for string in examples.strings]
        if not all(key in known for key in keys):
            pad = len(set(map(len, keys))) > 1
            found = classifiers.logits(module, params, examples.strings, pad=pad)
            known |= zip(keys, found, strict=True)
        scores[name] = _score(np.array([known[key] for key in keys]), examples.labels)
    return scores


def _score(logits: np.ndarray, labels: np.ndarray) -> shared.Scores:
    if np.isnan(logits).any():
        return {"accuracy": np.nan, "bits": np.nan}
    nats = np.logaddexp(0, np.where(labels, -logits, logits))
    return {"accuracy": np.mean((logits > 0) == labels), "bits": nats.mean() / math.log(2)}


def _leading(
    examples: Examples,
    count: int = shared.INSPECTED_STRINGS,
    length: int = shared.MAX_INSPECTED_LENGTH,
) -> tuple[np.ndarray, np.ndarray]:
    """The beginnings of the first few strings, padded, and their lengths."""
    strings = [string[:length] for string in examples.strings[:count]]
    symbols, lengths = Examples(strings, examples.labels).padded()
    return symbols.astype(np.int32), lengths
