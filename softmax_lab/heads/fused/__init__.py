"""A linear layer and its softmax as one operation.

| File | Job |
|---|---|
| `softmax` | Describes the problem. |
| `sums`, `mixture` | The sums over the vocabulary, and the losses that follow from them. |
| `tile` | The arithmetic of some tokens against some words. |
| `all_logits`, `token_tiles`, `word_chunks`, `cache_tiles` | The schedules: loops over tiles. |
| `gradients` | Sums the tiles' parts of the gradients. |
| `classes` | The loop for a softmax within each token's own class. |
| `skipping` | Leaves the masked tokens out. |
| `sizes` | How large a tile is, and how much memory a schedule takes. |
| `loss` | Chooses a schedule, and holds the custom gradients. |
| `devices` | Gives each device of a mesh its own tokens and words. |
"""

from softmax_lab.heads.fused.classes import within_classes
from softmax_lab.heads.fused.loss import TokenLoss, cross_entropy, statistics, total_loss
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import ExtraSums, Statistics

__all__ = [
    "ExtraSums",
    "Softmax",
    "Statistics",
    "TokenLoss",
    "cross_entropy",
    "statistics",
    "total_loss",
    "within_classes",
]
