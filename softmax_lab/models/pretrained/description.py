"""What a checkpoint's `config.json` says, first in its own terms and then in ours."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from softmax_lab import variants
from softmax_lab.errors import require

_HARMLESS = re.compile(
    # Notes on how the model was made or stored, and on its tokeniser.
    r"_.*|.*version.*|(torch_)?dtype|unsloth.*|is_llama_config|transformers\.js_config|n_ctx"
    r"|name_or_path|tokenizer_class|.*_token_ids?|n_special|predict_special_tokens"
    # Training, other heads, and the choice of kernels and outputs.
    r"|.*drop.*|initializer_range|gradient_checkpointing|pretraining_tp|summary_.*|id2label"
    r"|label2id|num_labels|problem_type|finetuning_task|task_specific_params|use_cache"
    r"|cache_implementation|sliding_window_size"
    r"|reorder_and_upcast_attn|attn_implementation|return_dict|output_.*|chunk_size_feed_forward"
    # The defaults of generation, which older versions saved here.
    r"|m(ax|in)_length|do_sample|temperature|top_[kp]|typical_p|num_.*(beam|return).*|.*_penalty"
)
"""Keys of a `config.json` that change no logit."""


@dataclasses.dataclass(frozen=True)
class Config:
    """A `config.json`, or an object within it. A key that is null counts as absent."""

    values: Mapping[str, Any]
    asked: set[str] = dataclasses.field(default_factory=set, compare=False)

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """A value of this type. Without a default, the key must be there."""
        self.asked.add(key)
        if self.values.get(key) is None:
            require(default is not ..., f"config.json lacks {key}.")
            return default
        require(
            kind not in (dict, list) or isinstance(self.values[key], kind),
            f"config.json's {key} must be a {kind.__name__}.",
        )
        return variants.convert(self.values[key], kind, f"config.json's {key}")

    def nullable(self, key: str, kind: Any, default: Any) -> Any:
        """A value for which null means none, and only absence the default."""
        return self.get(key, kind, None if key in self.values else default)

    def one_of(self, key: str, *implemented: Any) -> Any:
        """A value that is among those that we implement. The first is the default."""
        self.asked.add(key)
        value = implemented[0] if self.values.get(key) is None else self.values[key]
        require(
            value in implemented,
            f"{key}={value} is not implemented, only {', '.join(map(str, implemented))}.",
        )
        return value

    def require_all_known(self) -> None:
        """Refuses a key that is switched on, that nobody has asked for, and that may matter."""
        self.one_of("is_causal", True)
        for key, value in self.values.items():
            require(
                not value or key in self.asked or _HARMLESS.fullmatch(key),
                f"{key}={value} in config.json is not implemented. If it changes no logit, remove "
                "it from a copy of the model's folder.",
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """A public model as a case of our transformer.

    Attributes:
        options: The arguments of `model=transformer(...)`.
        scaling: The call string of its attention scaling.
        normalizer: That of its attention's normaliser.
        soft_cap: The cap on its logits, if any.
        vocab_size: The rows of its tables, which may be more than its tokeniser has tokens.
        context: The most tokens that it is made to read at once.
        tied: Whether its output layer scores with its input table.
    """

    options: Mapping[str, Any]
    scaling: str = "sqrt_d"
    normalizer: str = "softmax"
    soft_cap: float | None = None
    vocab_size: int
    context: int
    tied: bool


class Link(NamedTuple):
    """Some of our parameters and the checkpoint's tensors that hold the same rows, in order.

    Attributes:
        ours: Paths within the transformer's parameters, such as `layer_0/attention/query/weight`.
        theirs: The tensors' names. They have equally many rows.
        transposed: Whether they store a matrix as `[inputs, outputs]`.
        offset: What we add to them. Gemma's norms multiply by 1 + weight.
        optional: Whether they may be absent, and are then zero.
    """

    ours: Sequence[str]
    theirs: Sequence[str]
    transposed: bool = False
    offset: float = 0.0
    optional: bool = False
