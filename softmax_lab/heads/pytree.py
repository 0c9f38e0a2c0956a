"""Makes a head an immutable pytree, whose methods can be compiled."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax

from softmax_lab.heads.kernels import sharding


def static(**options: Any) -> Any:
    """Marks a head's field as a size or a setting: a number, a string or a tuple of them."""
    return dataclasses.field(metadata={"static": True}, **options)


def compiled(method: Callable[..., Any], **options: Any) -> Any:
    """`sharding.compiled` for a head's method. The hooks get the placement through `self`."""

    @functools.wraps(method)
    def on_mesh(head: Any, *args: Any, placement: sharding.Placement, **kwargs: Any) -> Any:
        head = copy.copy(head)
        head.__dict__["_placement"] = placement
        return method(head, *args, **kwargs)

    return sharding.compiled(on_mesh, **options)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(static,))
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree, whose leaves are its unmarked fields.

    `jax.tree_util.register_dataclass` would call `__init__` to rebuild a head, and so run a
    subclass's `__post_init__` on tracers and on JAX's placeholders.
    """

    def __init_subclass__(cls: Any) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
        fields = dataclasses.fields(cls)
        settings = [field.name for field in fields if field.metadata.get("static")]
        tables = [field.name for field in fields if field.name not in settings]
        settings.append("_placement")

        def unflatten(values: tuple[Any, ...], leaves: Any) -> Any:
            head = object.__new__(cls)
            head.__dict__.update(zip(settings + tables, (*values, *leaves), strict=True))
            return head

        def flatten_with_keys(head: Any) -> tuple[list[Any], tuple[Any, ...]]:
            leaves = [(jax.tree_util.GetAttrKey(name), getattr(head, name)) for name in tables]
            return leaves, tuple(getattr(head, name) for name in settings)

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten)
