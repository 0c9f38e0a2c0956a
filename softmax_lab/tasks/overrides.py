"""Runs a trained model under other settings than it was trained with."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from softmax_lab import variants
from softmax_lab.errors import require
from softmax_lab.tasks.config import flatten, read_settings
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import Params

KEYS = (
    "context",
    "dtype",
    "remat",
    "microbatches",
    "attention",
    "model",
    "test_length",
    "test_strings",
)
"""The config keys that act on a model after its training, with all that lies under them."""
_LEARNT = ("scaling", "normalizer")
"""A layer names what it learns of these variants `KIND_OPTION`; see `models.learnt_options`."""


def changed_settings(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """The settings with these values, by dotted key. The model keeps the options not named."""
    overrides = flatten(overrides)
    for key in overrides:
        require(
            key.partition(".")[0] in KEYS,
            f"{key} cannot be changed in a trained model. These can: context, dtype, remat, "
            "microbatches, test_length, test_strings, attention.scaling, attention.normalizer and "
            "the options under model.",
        )
    changed = read_settings(dataclasses.asdict(settings), overrides)
    if changed.model == settings.model:
        return changed
    return dataclasses.replace(changed, model=on_top_of(settings.model, changed.model))


def on_top_of(base: str, call: str) -> str:
    """`call`, with those arguments of `base` that it leaves out, if both name the same variant.

    So whoever stretches a model's rotary angles need not know their base.

    >>> on_top_of("a(x=1, y=rotary(base=5))", "a(y=rotary(stretch=yarn))")
    'a(x=1, y=rotary(base=5, stretch=yarn))'
    """
    under, over = variants.parse(base), variants.parse(call)
    if under.name != over.name:
        return call
    arguments = dict(under.arguments)
    for key, value in over.arguments.items():
        pair = arguments.get(key), value
        are_calls = all(isinstance(each, str) and variants.is_nested(each) for each in pair)
        arguments[key] = on_top_of(arguments[key], value) if are_calls else value
    return str(variants.Call(over.name, arguments))


def fitted_params(
    params: Params, init: Callable[[Any], Params], before: Settings, after: Settings
) -> Params:
    """Trained parameters, for the model that the changed settings describe.

    What a new scaling or normaliser would learn has the value in its call string, and what the old
    one learnt is dropped. Every other parameter must fit as it is.

    Args:
        params: Those trained under the settings `before`.
        init: `key -> params`, under the settings `after`.
        before: The settings of training.
        after: What `changed_settings` made of them.
    """
    old, new = before.attention.variants(), after.attention.variants()
    replaced = tuple(
        f"{kind}_" for kind in _LEARNT if old[f"attention.{kind}"] != new[f"attention.{kind}"]
    )
    if not replaced and before.model == after.model:
        return params
    key = jax.random.key(0)
    wanted = flatten_dict(jax.eval_shape(init, key))
    fresh = [path for path in wanted if path[-1].startswith(replaced)]
    kept = {p: leaf for p, leaf in flatten_dict(params).items() if not p[-1].startswith(replaced)}
    for path in sorted((wanted.keys() | kept.keys()) - set(fresh)):
        require(
            path in kept and path in wanted and kept[path].shape == wanted[path].shape,
            f"The trained weights do not fit model={after.model}: they differ in "
            f"{'.'.join(path)}. Only options without weights of their own can be changed.",
        )

    def fresh_params(key: Any) -> dict[Any, Any]:  # The compiler drops the rest of `init`.
        return {path: leaf for path, leaf in flatten_dict(init(key)).items() if path in fresh}

    fitted = unflatten_dict(kept | (jax.jit(fresh_params)(key) if fresh else {}))
    return {part: fitted.get(part, {}) for part in params}
