"""The settings that every task shares. Their defaults are the library's defaults."""

import dataclasses
from typing import ClassVar, Literal

from softmax_lab.attention import NORMALIZERS, SCALINGS
from softmax_lab.errors import require

BOOKKEEPING = (
    "devices",
    "weight_shards",
    "microbatches",
    "remat",
    "log_every",
    "eval_every",
    "checkpoint_every",
)
"""The keys that do not change what a run learns."""
CHANGEABLE = ("steps", *BOOKKEEPING)
"""The keys that may change when a run is resumed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    """The `attention.*` keys."""

    scaling: str = "sqrt_d"
    normalizer: str = "softmax"

    def variants(self) -> dict[str, str]:
        """The filled-in call strings, by config key."""
        return {
            "attention.scaling": SCALINGS.fill(self.scaling),
            "attention.normalizer": NORMALIZERS.fill(self.normalizer),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A validated config. Each task extends it with keys of its own, all with defaults."""

    memory_keys: ClassVar[tuple[str, ...]] = ("batch_size",)
    """The keys to lower when a device runs out of memory, beside the model's size."""

    task: str = ""
    model: str = ""
    seed: int = 0
    steps: int = 1000
    batch_size: int = 32
    learning_rate: float = 1e-3
    schedule: str = "constant"
    optimizer: str = "adam"
    clip_norm: float = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    microbatches: int = 1
    remat: bool = False
    devices: int = 0
    weight_shards: int = 1
    init_from: str = ""
    log_every: int = 50
    eval_every: int = 500
    checkpoint_every: int = 500
    attention: AttentionSettings = AttentionSettings()

    def __post_init__(self) -> None:
        require_at_least(self, 1, "steps", "batch_size", "microbatches", "weight_shards")
        require_at_least(self, 1, "log_every", "eval_every", "checkpoint_every")
        require_at_least(self, 0, "seed", "learning_rate", "clip_norm", "devices")
        for key in ("seed", "steps", "batch_size"):
            require(getattr(self, key) < 2**31, f"{key} must be below 2**31.")
        for key in ("learning_rate", "clip_norm"):
            require(getattr(self, key) < 3.4e38, f"{key} is too large for float32.")
        require(
            self.batch_size % self.microbatches == 0,
            f"microbatches={self.microbatches} must divide batch_size={self.batch_size}.",
        )


def require_at_least(settings: object, least: int, *keys: str) -> None:
    """Refuses any of these settings that is below `least`."""
    for key in keys:
        value = getattr(settings, key)
        require(value >= least, f"{key} must be at least {least}, not {value}.")
