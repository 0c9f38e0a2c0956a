"""The sizes and options of a transformer. Each task's call string follows from this list."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

import jax.numpy as jnp

from softmax_lab import variants
from softmax_lab.attention import NORMALIZERS, SCALINGS
from softmax_lab.attention.positions import POSITIONS, PositionScheme
from softmax_lab.errors import require
from softmax_lab.models import learnt_options, limits

Model = TypeVar("Model")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything but the weights.

    Attributes:
        head_dim: 0 means width / heads.
        ffn_width: 0 means four times the width.
        norm: A norm before each sublayer (and at the end), after each residual sum, or nowhere.
            `sandwich` is `pre` with a norm on each sublayer's output too, as in Gemma 2.
        layer_norm_eps: The ε of every norm, of either type.
        positions: A call string of `attention.positions`.
        max_positions: The size of a learnt table of positions.
        learn_per_head: Whether the per-head options of the scaling and the normaliser are trained,
            starting from the values in their call strings.
        kv_heads: The heads of the keys and values, which groups of queries share. 0 means `heads`.
        norm_type: Layer norm, or RMSNorm (Zhang and Sennrich, 2019).
        activation: That of the feed-forward network. `gelu_tanh` is GPT-2's approximation.
            `swiglu` and `geglu` are gated, by SiLU and by `gelu_tanh`.
        biases: In every linear layer and layer norm, in queries, keys and values only, or nowhere.
        qk_norm: An RMSNorm on each head's query and key, before their positions (as in Qwen3).
        window: A query sees the keys less than this far away. 0 means all keys.
        global_layers: The layers, counted from 0, that see all keys whatever the `window`.
        global_positions: Those layers' rotary positions, if they differ from `positions`.
        output_gate: Multiplies attention's output by σ(W x) (Qiu et al., 2025).
        scale_embeddings: Whether a model of text multiplies its embedded tokens by √width.
        query_init: Multiplies the initial query weights. With a scaling such as `log_n`, its
            reciprocal at a typical length starts the scores at the size that `sqrt_d` gives them.
        dtype: The type of the matrix products. Norms and softmax run in at least float32.
        remat: Whether the backward pass computes each layer again, to save memory.
    """

    width: int = 128
    layers: int = 2
    heads: int = 4
    head_dim: int = 0
    ffn_width: int = 0
    norm: Literal["pre", "post", "sandwich", "none"] = "pre"
    layer_norm_eps: float = 1e-5
    positions: Annotated[str, POSITIONS] = "rotary"
    max_positions: int = 1024
    dropout: float = 0.0
    learn_per_head: bool = True
    kv_heads: int = 0
    norm_type: Literal["layer", "rms"] = "layer"
    activation: Literal["relu", "gelu", "gelu_tanh", "swiglu", "geglu"] = "relu"
    biases: Literal["all", "qkv", "none"] = "all"
    qk_norm: bool = False
    window: int = 0
    output_gate: bool = False
    scale_embeddings: bool = True
    global_layers: tuple[int, ...] = ()
    global_positions: str | None = None
    query_init: float = 1.0

    # These come from the task and from other config keys, and so are in no call string.
    causal: bool = False
    scaling: str = "sqrt_d"
    normalizer: str = "softmax"
    dtype: Any = jnp.float32
    remat: bool = False

    def __post_init__(self) -> None:
        self._check_ranges()
        require(
            self.head_dim or self.width % self.heads == 0,
            f"heads={self.heads} must divide width={self.width}, unless head_dim is set.",
        )
        object.__setattr__(self, "head_dim", self.head_dim or self.width // self.heads)
        object.__setattr__(self, "ffn_width", self.ffn_width or 4 * self.width)
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        require(
            self.heads % self.kv_heads == 0,
            f"kv_heads={self.kv_heads} must divide heads={self.heads}.",
        )
        inner = (self.heads + self.kv_heads) * self.head_dim + self.ffn_width
        limits.require_stack("The transformer", self.layers, 2 * self.width * inner)
        scheme = self.position_scheme
        require(
            isinstance(scheme, PositionScheme),
            f"positions={self.positions} must return an attention.PositionScheme.",
        )
        require(
            not (self.causal and scheme.reads_length),
            f"positions={self.positions} reads the whole length, which a causal model cannot know.",
        )
        require(
            self.causal or not scheme.needs_causality,
            f"positions={self.positions} needs a causal model, but this one sees later tokens.",
        )

    def of_layer(self, index: int) -> "Architecture":
        """The options as they hold in one layer."""
        if index not in self.global_layers:
            return self
        return dataclasses.replace(
            self, window=0, positions=self.global_positions or self.positions
        )

    @property
    def norms_inputs(self) -> bool:
        """Whether each sublayer, and the output layer, reads a normed stream."""
        return self.norm in ("pre", "sandwich")

    @property
    def position_scheme(self) -> PositionScheme:
        """The functions that `positions` names."""
        sizes = ("width", "heads", "head_dim", "max_positions")
        return POSITIONS.build(self.positions, **{key: getattr(self, key) for key in sizes})

    @property
    def has_position_table(self) -> bool:
        """Whether `max_positions` bounds the length."""
        return POSITIONS.takes(self.positions, "max_positions")

    def idle_options(self) -> dict[str, str]:
        """The options that can have no effect, given the others, and the reason for each."""
        idle = {}
        if not self.has_position_table:
            idle["max_positions"] = f"positions={self.positions} has no table"
        if self.norm == "none":
            idle["norm_type"] = "norm=none"
        if self.norm == "none" and not self.qk_norm:
            idle["layer_norm_eps"] = "norm=none"
        bound = SCALINGS.bind(self.scaling), NORMALIZERS.bind(self.normalizer)
        if not any(map(learnt_options.has_any, bound)):
            idle["learn_per_head"] = f"{self.scaling} and {self.normalizer} have nothing to learn"
        return idle

    def _check_ranges(self) -> None:
        check = functools.partial(limits.require_size, "The transformer")
        check(width=self.width, heads=self.heads)
        check(least=0, head_dim=self.head_dim, kv_heads=self.kv_heads)
        check(least=0, most=4 * limits.MAX_WIDTH, ffn_width=self.ffn_width)
        check(most=limits.MAX_POSITIONS, max_positions=self.max_positions)
        check(least=0, most=limits.MAX_POSITIONS, window=self.window)
        limits.require_dropout("The transformer", self.dropout)
        require(self.query_init > 0, f"query_init must be above 0, not {self.query_init}.")
        require(
            all(0 <= index < self.layers for index in self.global_layers),
            f"global_layers must be from 0 to {self.layers - 1}, not {self.global_layers}.",
        )
        if self.global_positions:
            names = {variants.parse(own).name for own in (self.positions, self.global_positions)}
            require(
                self.global_layers and names <= {"rotary", "none"},
                "global_positions needs global_layers, and both it and positions must be rotary or "
                "none.",
            )
        require(
            0 <= self.layer_norm_eps <= 1e12,
            f"layer_norm_eps must not be negative, nor above 1e12; it is {self.layer_norm_eps}.",
        )


def with_options(
    *, omit: Collection[str] = (), uses: Collection[str] = (), **defaults: Any
) -> Callable[[Callable[..., Model]], Callable[..., Model]]:
    """Turns `make(architecture, *, context)` into a constructor with `Architecture`'s options.

    The constructor also takes `attention` (a mapping of the call strings `scaling` and
    `normalizer`), `dtype` and `remat`. It warns of an option that is changed to no effect.

    Args:
        omit: The options that this model does not offer.
        uses: The options that `make` itself reads, and that are therefore never idle.
        **defaults: This model's values of `Architecture`'s fields, where they differ.
    """
    hidden = {"causal", "scaling", "normalizer", *omit}
    parameters = [
        parameter.replace(default=defaults.get(key, parameter.default))
        for key, parameter in inspect.signature(Architecture).parameters.items()
        if key not in hidden
    ]
    attention = inspect.Parameter("attention", inspect.Parameter.KEYWORD_ONLY, default=None)

    def decorate(make: Callable[..., Model]) -> Callable[..., Model]:
        _, *own = inspect.signature(make).parameters.values()
        signature = inspect.Signature([*parameters, attention, *own])

        @functools.wraps(make)
        def constructor(*, attention: Mapping[str, str] | None = None, **options: Any) -> Model:
            signature.bind(**options)
            context = {p.name: options.pop(p.name) for p in own if p.name in options}
            architecture = Architecture(**{**defaults, **options, **(attention or {})})
            for key, reason in architecture.idle_options().items():
                # A stored run names every option, so one that has its default is no mistake.
                changed = key in options and options[key] != signature.parameters[key].default
                if changed and key not in uses:
                    warnings.warn(f"model.{key} has no effect: {reason}.", stacklevel=2)
            return make(architecture, **context)

        constructor.__signature__ = signature  # type: ignore[attr-defined]
        return constructor

    return decorate
