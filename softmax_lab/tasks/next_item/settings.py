"""The config keys and the model of a recommender."""

import dataclasses

from softmax_lab.data.events import EventSettings
from softmax_lab.models import CONTEXT
from softmax_lab.models.architecture import Architecture, with_options
from softmax_lab.models.body import Body
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.tasks.settings import Settings, require_at_least
from softmax_lab.variants import Registry


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextItemSettings(Settings):
    """The shared keys, and these.

    Attributes:
        context: The most events that the model reads, and the length of a packed row.
        tie_embeddings: Whether the head scores with the input table. None does so if it can.
        valid_users: Validation ranks the targets of at most this many users, chosen at random.
    """

    task: str = "next_item"
    model: str = "transformer"
    head: str = "sampled"
    context: int = 50
    tie_embeddings: bool | None = None
    valid_users: int = 10_000
    steps: int = 3000
    learning_rate: float = 2e-3
    schedule: str = "cosine"
    batch_size: int = 16
    eval_every: int = 600
    checkpoint_every: int = 600
    log_every: int = 100
    data: EventSettings = dataclasses.field(default_factory=EventSettings)

    memory_keys = ("batch_size", "context", "model.width")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "context", "valid_users")


@with_options(causal=True, width=64, heads=1, ffn_width=64, dropout=0.5)
def transformer(architecture: Architecture) -> Body:
    """A causal transformer of SASRec's size (Kang and McAuley, 2018)."""
    return CausalTransformer(architecture)


MODELS: Registry[Body] = Registry("model", {"transformer": transformer}, context=CONTEXT)
