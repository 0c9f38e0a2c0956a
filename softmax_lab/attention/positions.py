"""Position schemes: how a transformer learns where each token is.

Below, i and j are positions, counted from 0, and n is the length of the sequence.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from softmax_lab.attention.positions_rotary import STRETCHES, geometric, rotate
from softmax_lab.errors import require
from softmax_lab.variants import Registry

Params = dict[str, Any]
BASE = 10_000.0


class KeyInfo(NamedTuple):
    """What a layer knows of all its keys, cached ones included. Each query is among them.

    Attributes:
        positions: `[batch, keys]`. They start from 0 in each packed document.
        features: What the scheme's `read` gave for each key, and zeros at padding; or None.
        in_order: Whether the positions rise by one along each sequence.
    """

    positions: Array
    features: Any
    in_order: bool = False

    def distance(self, batch: Array, i: Array, j: Array) -> Array:
        """How many positions key j lies before query i."""
        # `attend` computes a function of `i - j` only once for each diagonal.
        return i - j if self.in_order else self.positions[batch, i] - self.positions[batch, j]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PositionScheme:
    """Pure functions, of which a scheme gives those that it needs. The model owns the `params`.

    `i` is `[batch or 1, length]`. In a layer, `params` also holds that layer's own arrays.

    Attributes:
        init: `key -> params`, a dict of the arrays to learn, which all layers share.
        layer_init: The same for the arrays that each layer has for itself.
        add: `(params, i, n) -> [batch or 1, length, width]`, added to the embedded tokens.
        query: `(params, q, i) -> q`, on each layer's `[batch, length, heads, head_dim]`.
        key: The same for the keys, which may have fewer heads.
        bias: `(params, i, j) -> [batch or 1, queries, keys, heads or 1]`, added to the scores after
            scaling. Here `i` is `[batch or 1, queries, 1]` and `j` is `[batch or 1, 1, keys]`.
        read: `(params, x) -> [batch, length, n]`, from a layer's input. It is cached with the keys.
        score_mod: `(params, keys) -> ` the `score_mod` of `attend`. `keys` is a `KeyInfo`.
        mask_mod: Likewise for `mask_mod`.
        alibi_slopes: `[heads]`. The bias −slope · |i − j|, in the form that cuDNN can take.
        needs_causality: Whether a model that is not causal must refuse the scheme.
        reads_length: Whether `add` needs `n`, `[batch or 1, 1]`, which is otherwise None. A causal
            model cannot know it, and refuses such a scheme.
    """

    init: Callable[[PRNGKeyArray], Params] | None = None
    add: Callable[[Params, Array, Any], Array] | None = None
    query: Callable[[Params, Array, Array], Array] | None = None
    key: Callable[[Params, Array, Array], Array] | None = None
    bias: Callable[[Params, Array, Array], Array] | None = None
    alibi_slopes: Float[ArrayLike, " heads"] | None = None
    reads_length: bool = False
    layer_init: Callable[[PRNGKeyArray], Params] | None = None
    read: Callable[[Params, Array], Array] | None = None
    score_mod: Callable[[Params, KeyInfo], Callable[..., Array]] | None = None
    mask_mod: Callable[[Params, KeyInfo], Callable[..., Array]] | None = None
    needs_causality: bool = False


def none() -> PositionScheme:
    """No positions. A causal model can still count the tokens that it sees."""
    return PositionScheme()


def learnt(width: int, max_positions: int) -> PositionScheme:
    """A learnt vector for each of the model's `max_positions`."""

    def add(params: Params, i: Any, n: Any) -> Array:
        table = jnp.asarray(params["table"])
        return table.at[i].get(mode="fill", wrap_negative_indices=False)  # NaN outside the table.

    return PositionScheme(init=_normal("table", max_positions, width), add=add)


def sinusoidal(width: int) -> PositionScheme:
    """Sines, then cosines, at geometric frequencies (Vaswani et al., 2017)."""

    def add(params: Params, i: Any, n: Any) -> Array:
        angles = i[..., None] * jnp.asarray(geometric((width + 1) // 2, BASE))
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[..., :width]

    return PositionScheme(add=add)


def rotary(
    head_dim: int,
    *,
    base: float = BASE,
    stretch: Annotated[str, STRETCHES] = "none",
    interleaved: bool = False,
) -> PositionScheme:
    """Rotates queries and keys in proportion to their positions (RoPE; Su et al., 2021)."""
    require(head_dim % 2 == 0, f"Rotary positions need an even head_dim, not {head_dim}.")
    require(base > 1, f"rotary's base must be above 1, not {base}.")
    frequencies = STRETCHES.bind(stretch)(geometric(head_dim // 2, base), base)

    def turn(params: Params, x: Any, i: Any) -> Array:
        return rotate(x, i, frequencies, interleaved=interleaved)

    return PositionScheme(query=turn, key=turn)


def alibi(heads: int, *, share: float = 1.0, slopes: tuple[float, ...] = ()) -> PositionScheme:
    """Subtracts slope · distance in the first `share` of the heads (ALiBi; Press et al., 2022).

    The slopes of h heads are 2^(−8/h), 2^(−16/h), …, 2^−8. Where h is no power of two, those of the
    power below are followed by every other one of the power above. The other heads have slope 0.
    `slopes` gives each head's own instead, as a head that is to find the previous token needs.
    """
    if slopes:
        require(share == 1, "Give alibi either a share or slopes, in which 0 leaves a head free.")
        require(
            len(slopes) == heads and min(slopes) >= 0,
            f"alibi needs a slope of 0 or more for each of heads={heads}, not {slopes}. "
            "Set model.positions to alibi(slopes=(...)) with that many, or to another scheme.",
        )
        return PositionScheme(alibi_slopes=np.array(slopes, float))
    count = round(share * heads) if 0 < share <= 1 else 0
    require(
        count >= 1 and abs(share * heads - count) < 0.01,
        f"alibi's share={share} of heads={heads} must be a whole number from 1 to {heads}.",
    )
    below = 1 << (count.bit_length() - 1)
    ranks = np.concatenate([np.arange(1, below + 1), np.arange(count - below) + 0.5])
    return PositionScheme(alibi_slopes=np.pad(2.0 ** (-8 * ranks / below), (0, heads - count)))


def hard_alibi(heads: int, *, local: int = 4) -> PositionScheme:
    """Head m sees only its last m keys, up to `local`; the rest see all (Jelassi et al., 2024)."""
    require(
        1 <= local <= heads, f"hard_alibi's local must be from 1 to heads={heads}, not {local}."
    )

    def mask_mod(params: Params, keys: KeyInfo) -> Callable[..., Array]:
        return lambda b, h, i, j: (h >= local) | (keys.distance(b, i, j) <= h)

    return PositionScheme(mask_mod=mask_mod, needs_causality=True)


def scale_invariant(
    head_dim: int, *, tau: float = 10.0, rotary_share: float = 0.0
) -> PositionScheme:
    """a·z + 1 − a², with a² = 1 + 2 ln(1 + distance / τ) (Anson et al., 2025).

    The paper also rotates the faster pairs of coordinates (p-RoPE), which is `rotary_share`.
    """
    require(
        tau > 0 and 0 <= rotary_share <= 1, "tau must be above 0, and rotary_share from 0 to 1."
    )
    require(
        head_dim % 2 == 0 or not rotary_share, f"Rotation needs an even head_dim, not {head_dim}."
    )
    pairs = head_dim // 2
    frequencies = geometric(pairs, BASE) * (np.arange(pairs) < rotary_share * pairs)

    def score_mod(params: Params, keys: KeyInfo) -> Callable[..., Array]:
        def scaled(z: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
            a_squared = 1 + 2 * jnp.log1p(jnp.abs(keys.distance(b, i, j)) / tau)
            return jnp.sqrt(a_squared) * z + 1 - a_squared

        return scaled

    turn = (
        (lambda params, x, i: rotate(x, i, frequencies, interleaved=False))
        if rotary_share
        else None
    )
    return PositionScheme(query=turn, key=turn, score_mod=score_mod)


def forgetting(width: int, heads: int) -> PositionScheme:
    """z + c_i − c_j, with c the running sum of a learnt gate ln σ(w·x + b) (Lin et al., 2025)."""

    def layer_init(key: PRNGKeyArray) -> Params:
        return {"w": 0.02 * jax.random.normal(key, (width, heads)), "b": jnp.zeros(heads)}

    def read(params: Params, x: Array) -> Array:
        return jax.nn.log_sigmoid(x @ params["w"] + params["b"])

    def score_mod(params: Params, keys: KeyInfo) -> Callable[..., Array]:
        c = jnp.cumsum(keys.features, axis=1)
        return lambda z, b, h, i, j: z + (c[b, i, h] - c[b, j, h])

    return PositionScheme(
        layer_init=layer_init, read=read, score_mod=score_mod, needs_causality=True
    )


def first(width: int) -> PositionScheme:
    """[i = 1] in the first coordinate, for learning FIRST (Chiang and Cholak, 2022)."""
    return PositionScheme(add=lambda params, i, n: (i[..., None] == 1) & (jnp.arange(width) == 0))


def parity(width: int) -> PositionScheme:
    """(i/n)·r in half the coordinates and cos(iπr) in the rest, with each r = e^t learnt."""

    def add(params: Params, i: Any, n: Any) -> Array:
        phases = i[..., None] * jnp.exp(params["log_rates"])
        is_ramp = jnp.arange(width) < width // 2
        return jnp.where(is_ramp, phases / n[..., None], jnp.cos(jnp.pi * phases))

    return PositionScheme(init=_normal("log_rates", width), add=add, reads_length=True)


def features(width: int) -> PositionScheme:
    """A learnt mix of [i = 1], i/n and (−1)^i: all that the hand-built transformers need."""

    def add(params: Params, i: Any, n: Any) -> Array:
        ones = jnp.ones(jnp.broadcast_shapes(i.shape, n.shape), float)
        columns = [ones * (i == 1), ones * i / n, ones * (1 - 2 * (i % 2))]
        return jnp.stack(columns, -1) @ params["table"]

    return PositionScheme(init=_normal("table", 3, width), add=add, reads_length=True)


def _normal(name: str, *shape: int) -> Callable[[PRNGKeyArray], Params]:
    return lambda key: {name: jax.random.normal(key, shape, jnp.float32)}


POSITIONS: Registry[PositionScheme] = Registry(
    "position scheme",
    {
        "rotary": rotary,
        "sinusoidal": sinusoidal,
        "learnt": learnt,
        "none": none,
        "first": first,
        "parity": parity,
        "features": features,
        "alibi": alibi,
        "hard_alibi": hard_alibi,
        "scale_invariant": scale_invariant,
        "forgetting": forgetting,
    },
    context=("width", "heads", "head_dim", "max_positions"),
)


def register_positions(name: str, constructor: Callable[..., Any]) -> None:
    """Adds a value of a transformer's `positions`: `constructor(*, options) -> PositionScheme`.

    It is also given those of the model's `width`, `heads`, `head_dim` and `max_positions` that it
    has parameters for. With the last, the model refuses sequences longer than that.
    """
    POSITIONS.register(name, constructor)
