"""Row-sparse gradients, and optimisers whose cost does not grow with an embedding matrix's size.

Never hand a tree that holds a `RowGrad` to plain optax or `jax.tree.map`: they would take its ids
for numbers. Use the functions here, or call `to_dense` first.
"""

from optax import chain

from softmax_lab.optim.optimizers import adagrad, clip_by_global_norm, lazy_adam, sgd
from softmax_lab.optim.rows import (
    RowGrad,
    add,
    apply_updates,
    embedding_grad,
    global_norm,
    scale,
    to_dense,
)

__all__ = [
    "RowGrad",
    "adagrad",
    "add",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "embedding_grad",
    "global_norm",
    "lazy_adam",
    "scale",
    "sgd",
    "to_dense",
]
