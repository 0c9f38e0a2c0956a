"""How heads meet a mesh of devices.

Some mesh axes split the tokens, and some may split a table's rows. Explicit axes show in the
arrays' types. Of automatic axes nothing is known while tracing, so the one named "vocab" is taken
to split the rows, and all the others the tokens.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from softmax_lab.errors import InputError, require
from softmax_lab.heads.kernels.blocks import LogitBlock, TableLayout
from softmax_lab.ids import narrow_ids
from softmax_lab.meshes import mesh_of, spec_of, with_automatic_axes
from softmax_lab.optim.rows import RowGrad

VOCAB_AXIS = "vocab"

Axes = tuple[str, ...]


class Placement(NamedTuple):
    """The mesh axes that split the tokens and the rows of a table."""

    mesh: AbstractMesh = AbstractMesh((), ())
    tokens: Axes = ()
    vocab: Axes = ()
    manual_vocab: Axes = ()
    """Axes of the caller's own `shard_map`, along which the table at hand is one device's rows."""

    def parts(self, axes: Axes) -> int:
        """Into how many parts these axes split an array."""
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def splits(self, rows: int) -> bool:
        """Whether a table of this many rows is split, into equal parts."""
        return bool(self.vocab) and rows % self.parts(self.vocab) == 0

    def within(self, mesh: AbstractMesh) -> "Placement":
        """The same placement once the mesh's axes are automatic, less the axes of one device."""
        tokens, vocab = (
            tuple(axis for axis in axes if axis in mesh.auto_axes and mesh.shape[axis] > 1)
            for axes in (self.tokens, self.vocab)
        )
        return Placement(mesh, tokens, vocab, self.manual_vocab)

    def shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """`function` on each device's part of its arguments."""
        axes: set[str] = set()  # This stands for all axes but those that an outer `vmap` has taken.
        if self.mesh.manual_axes:
            # JAX cannot lower the residuals of one `shard_map` inside another, so none are kept.
            axes, function = set(self.mesh.auto_axes), jax.checkpoint(function)
        return jax.shard_map(
            function, mesh=self.mesh, axis_names=axes, in_specs=in_specs, out_specs=out_specs
        )


def block_specs(block: LogitBlock, vocab: Axes) -> Any:
    """The specs of a block whose rows these axes split."""
    by_row = PartitionSpec(vocab or None)
    bias, offset = jax.tree.map(lambda _: by_row, (block.bias, block.offset))
    table = by_row if block.layout is TableLayout.VD else PartitionSpec(None, vocab or None)
    whole = jax.tree.map(lambda _: PartitionSpec(), block)
    return whole._replace(table=table, bias=bias, offset=offset)


def varying_alike(arrays: Any) -> Any:
    """Inside `shard_map`, marks each array as varying along every axis that any of them does.

    A custom gradient can then leave each device's part as it is: transposing the marks sums them.
    """

    def varying(array: Any) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    def marked(array: Any) -> Any:
        missing = tuple(sorted(axes - varying(array)))
        mark = functools.partial(lax.pcast, axis_name=missing, to="varying")
        if not missing or array.dtype != jnp.bfloat16 or mesh_of(array).are_all_axes_manual:
            return mark(array) if missing else array
        # On a CPU, XLA crashes if it sums bfloat16 over a mesh that is only partly manual.
        return lax.platform_dependent(
            array, cpu=lambda x: mark(x.astype(jnp.float32)).astype(x.dtype), default=mark
        )

    axes = frozenset().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(marked, arrays)


def like_the_batch(arguments: Mapping[str, Any], results: Any) -> Any:
    """Splits each result that has an entry for each token as the batch is split."""
    shape, spec = _batch(arguments)
    return jax.tree.map(
        lambda x: spec if x.shape[: len(shape)] == shape else PartitionSpec(), results
    )


def like_the_inputs(arguments: Mapping[str, Any], results: Any) -> Any:
    """Splits `loss, (grads, hidden_grad)` as `params` and `hidden` are. A `RowGrad` stays whole."""

    def like(param: Any, grad: Any) -> PartitionSpec:
        return PartitionSpec() if isinstance(grad, RowGrad) else spec_of(param)

    grads = jax.tree.map(like, arguments["params"], results[1][0])
    return PartitionSpec(), (grads, spec_of(arguments["hidden"]))


def compiled(
    function: Callable[..., Any],
    *,
    static_argnames: str | tuple[str, ...] = (),
    result_specs: Callable[[Mapping[str, Any], Any], Any] = like_the_batch,
) -> Any:
    """`jax.jit` that also takes arrays on a mesh with explicit axes, and 64-bit NumPy ids.

    The placement is read off the arguments that are named `hidden`, `targets`, `params`,
    `embedding`, `layout` and `vocab_axis`.

    Args:
        function: Is traced with automatic axes only, and is also given the keyword `placement`.
        static_argnames: Keyword-only arguments that are not traced.
        result_specs: `(arguments by name, shapes of the results) -> their explicit specs`.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames
    signature = inspect.signature(function)

    def placed(*args: Any, _split_tokens: bool = True, **kwargs: Any) -> Any:
        arguments = signature.bind_partial(*args, **kwargs).arguments | kwargs
        placement = _read_placement(mesh_of((args, kwargs)), arguments)
        placement = placement if _split_tokens else placement._replace(tokens=())
        static = {name: kwargs.pop(name) for name in names if name in kwargs}

        def automatic(args: Any, kwargs: Any) -> Any:
            own = placement.within(mesh_of((args, kwargs)))
            return function(*args, **kwargs, **static, placement=own)

        specs = functools.partial(result_specs, arguments)
        return with_automatic_axes(automatic, args, kwargs, specs=specs)

    placed.__name__ = function.__name__  # It names the program in profiles.
    jitted = jax.jit(placed, static_argnames=(*names, "_split_tokens"))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = narrow_ids((args, kwargs))
        try:
            return jitted(*args, **kwargs)
        except ValueError as error:
            # An outer `vmap` has taken a mesh axis for its batch. JAX has no other way to say so.
            if "spmd_axis_name" not in str(error):
                raise
        return jitted(*args, **kwargs, _split_tokens=False)

    return call


def _batch(arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], PartitionSpec]:
    """The batch's shape and its explicit spec: that of `hidden` or, failing that, of `targets`."""
    leaves = jax.tree.leaves(arguments.get("hidden"))
    if len(leaves) != 1:
        return (), PartitionSpec()
    shape = leaves[0].shape[:-1]
    specs = [tuple(spec_of(arguments.get(name)))[: len(shape)] for name in ("hidden", "targets")]
    return shape, PartitionSpec(*next(filter(any, specs), ()))


def _read_placement(mesh: AbstractMesh, arguments: Mapping[str, Any]) -> Placement:
    given = _axes(arguments.get("vocab_axis"))
    manual = tuple(axis for axis in given if axis not in (*mesh.auto_axes, *mesh.explicit_axes))
    try:
        lax.axis_size(manual)
    except NameError:
        raise InputError(
            f"vocab_axis is {arguments['vocab_axis']!r}, but the mesh in force has the axes "
            f"{mesh.axis_names}. Name one of them, and enter the mesh with jax.set_mesh."
        ) from None

    params = arguments.get("params", arguments)
    table = spec_of(params.get("embedding")) if isinstance(params, Mapping) else PartitionSpec()
    in_type = _axes(table[arguments.get("layout") == "dv"]) if len(table) == 2 else ()
    vocab = tuple(axis for axis in given if axis not in manual)
    require(
        not vocab or not in_type or set(in_type) <= set(vocab),
        f"vocab_axis is {given}, but the vocabulary is sharded over {in_type}.",
    )
    if not given:
        vocab = in_type or ((VOCAB_AXIS,) if VOCAB_AXIS in mesh.auto_axes else ())
    batch = [axis for entry in _batch(arguments)[1] for axis in _axes(entry)]
    tokens = tuple(axis for axis in (*batch, *mesh.auto_axes) if axis not in vocab)
    return Placement(mesh, tokens, vocab, manual)


def _axes(entry: str | Axes | None) -> Axes:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())
