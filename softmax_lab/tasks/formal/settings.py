"""The config keys of the task `formal_language`."""

import dataclasses

from softmax_lab.data.labelled import LabelledSettings
from softmax_lab.errors import require
from softmax_lab.formal.constructions import CONSTRUCTIONS
from softmax_lab.tasks.formal.length_generalization import LengthSettings

DRAWING_KEYS = ("language", "min_train_length", "train_length", "test_length", "test_strings")
"""The keys that say which strings are drawn, and whose place files take."""
_BUNDLED = {
    "first": ("first", None, 10, 1000, 100),
    "parity": ("parity", None, 10, 100, 100),
    "formal": ("parity", 1, 40, 500, 100),
}
"""Their values in the bundled configs. These give way to files; a user's own values are refused."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormalSettings(LengthSettings):
    """The defaults are Chiang and Cholak's settings for FIRST, but for fewer steps.

    Training lengths are uniform from `min_train_length` to `train_length`. None means that every
    string has `train_length`.
    """

    model: str = "transformer"
    language: str = "first"
    min_train_length: int | None = None
    data: LabelledSettings = dataclasses.field(default_factory=LabelledSettings)
    steps: int = 5000
    batch_size: int = 1
    learning_rate: float = 3e-4
    log_every: int = 500
    eval_every: int = 5000
    checkpoint_every: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        name, call, _ = self.init_from.partition("(")
        require(
            not (call and name in CONSTRUCTIONS.names()),
            "init_from names a run folder. To start from a construction, set "
            f"model={self.init_from!r}.",
        )
        require(
            0 <= (self.min_train_length or 0) <= self.train_length,
            f"min_train_length must be from 0 to train_length={self.train_length}, or None; it is "
            f"{self.min_train_length}.",
        )
        if self.data.source:
            self._require_nothing_to_draw()
        else:
            require(
                self.data == LabelledSettings(holdout=self.data.holdout),
                "data.* needs a file: set data.source.",
            )

    def _require_nothing_to_draw(self) -> None:
        changes = (
            [k for k, value in zip(DRAWING_KEYS, values, strict=True) if getattr(self, k) != value]
            for values in _BUNDLED.values()
        )
        changed = min(changes, key=len)
        require(
            not changed,
            f"{' or '.join(changed)} does not apply to the strings of data.source. Leave it unset, "
            f"or as one of the configs {', '.join(_BUNDLED)} has it.",
        )
