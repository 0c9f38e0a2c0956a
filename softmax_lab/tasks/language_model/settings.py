"""The config keys of a language model, with the library's defaults."""

import dataclasses

from softmax_lab import variants
from softmax_lab.data import sources
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.heads.registry import HEADS
from softmax_lab.models import BODIES
from softmax_lab.models.pretrained import Pretrained
from softmax_lab.tasks.head_workload import HeadWorkload
from softmax_lab.tasks.language_model.public_tokenizer import tokenizer_of
from softmax_lab.tasks.model_setup import build_model
from softmax_lab.tasks.overrides import on_top_of
from softmax_lab.tasks.settings import AttentionSettings, Settings, require_at_least

MAX_SHARDS = 65_536


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModelSettings(Settings):
    """The shared keys, and these.

    Attributes:
        pretrained: A Hugging Face folder or hub name, which sets the body, its first weights and
            the tokeniser.
        context: The tokens in each row of a batch.
        input_layer: What turns an id into a vector.
        tie_embeddings: Whether the head scores with the input layer's table. None is as the public
            model has it, if there is one, and else False.
        freeze_body: Whether to train the head alone, on the input layer and body of `init_from`
            or `pretrained`.
        word_vectors: A run folder whose input embeddings a clustered head groups the words by.
            It may also repeat `pretrained`.
        table_shards: The devices over which each word table's rows are spread.
    """

    task: str = "language_model"
    model: str = "lstm"
    head: str = "adaptive"
    pretrained: str = ""
    context: int = 32
    input_layer: str = "embedding"
    tie_embeddings: bool | None = None
    freeze_body: bool = False
    word_vectors: str = ""
    table_shards: int = 1
    data: DataSettings = dataclasses.field(default_factory=DataSettings)

    memory_keys = ("batch_size", "context", "model.width", "data.max_vocab")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "context", "table_shards")
        require(self.table_shards <= MAX_SHARDS, f"table_shards is at most {MAX_SHARDS:,}.")
        require(
            self.init_from or self.pretrained or not self.freeze_body,
            "freeze_body needs a trained body: set init_from to an earlier run's folder, or "
            "pretrained to a public model.",
        )
        for key, given, default in (
            ("data.tokenizer", self.data.tokenizer, DataSettings.tokenizer),
            ("input_layer", self.input_layer, LanguageModelSettings.input_layer),
        ):
            require(
                given == default or not self.pretrained,
                f"A pretrained model brings its own {key}, so remove {key}={given}.",
            )

    def with_published(self, public: Pretrained) -> "LanguageModelSettings":
        """The settings with a public model's body, attention and cap, unless they name others."""
        model = "transformer" if self.model == LanguageModelSettings.model else self.model
        require(
            variants.parse(model).name == "transformer",
            f"A pretrained model brings its own body, so set model=transformer, not {model}.",
        )
        attention = self.attention
        if attention.scaling == AttentionSettings.scaling:
            attention = dataclasses.replace(attention, scaling=public.description.scaling)
        if attention.normalizer == AttentionSettings.normalizer:
            attention = dataclasses.replace(attention, normalizer=public.description.normalizer)
        head, cap = self.head, public.description.soft_cap
        if (
            cap
            and HEADS.takes(head, "soft_cap")
            and "soft_cap" not in variants.parse(head).arguments
        ):
            head = variants.with_argument(head, ["soft_cap"], cap)
        model = on_top_of(public.model, model)
        return dataclasses.replace(self, model=model, attention=attention, head=head)

    def head_workload(self) -> HeadWorkload:
        """The head's share of a step."""
        public = Pretrained.at(self.pretrained) if self.pretrained else None
        dim = build_model(BODIES, self.with_published(public) if public else self).output_dim

        def vocabulary() -> Vocabulary:
            tokenizer = tokenizer_of(public) if public else None
            return sources.load(self.data, tokenizer=tokenizer).vocabulary

        return HeadWorkload(self.head, self.batch_size * self.context, dim, vocabulary)
