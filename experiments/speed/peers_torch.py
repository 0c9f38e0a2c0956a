"""The PyTorch contenders of peers.py. Each does its work and returns the loss."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Run = Callable[[], float]


def tensor(values: Any, **options: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values), device=DEVICE, **options)


def differentiating(loss: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> Run:
    def run() -> float:
        value = loss()
        torch.autograd.grad(value, leaves)
        return value.item()

    return run


def exact(params: Any, hidden: Any, targets: Any) -> dict[str, Any]:
    """`cross_entropy`, and `linear_cross_entropy` at several chunk sizes."""
    h, table, bias = (
        tensor(x, requires_grad=True) for x in (hidden, params["embedding"], params["bias"])
    )
    y = tensor(targets).long()

    def chunked(size: int) -> Callable[[], torch.Tensor]:
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        return lambda: functional.linear_cross_entropy(
            h, table, y, linear_bias=bias, options=options
        )

    losses = {f"torch linear_cross_entropy({size})": chunked(size) for size in (256, 512, 1024)}
    losses["torch cross_entropy"] = lambda: functional.cross_entropy(
        functional.linear(h, table, bias), y
    )
    return {name: differentiating(loss, [h, table, bias]) for name, loss in losses.items()}


def adaptive(head: Any, params: Any, hidden: Any, targets: Any) -> Run:
    """`AdaptiveLogSoftmaxWithLoss` with our weights. It is given ids by frequency, as it needs."""
    layer = torch.nn.AdaptiveLogSoftmaxWithLoss(head.dim, head.vocab_size, list(head.cutoffs))
    weights = {"head.weight": params["head"]}
    for i in range(len(head.cutoffs)):
        tail = params[f"tail_{i + 1}"]
        weights |= {
            f"tail.{i}.0.weight": tail["projection"],
            f"tail.{i}.1.weight": tail["embedding"],
        }
    layer.to(DEVICE).load_state_dict({name: tensor(value) for name, value in weights.items()})
    h, y = tensor(hidden, requires_grad=True), tensor(head.ranks[targets]).long()
    return differentiating(lambda: layer(h, y).loss, [h, *layer.parameters()])


def sampled_step(head: Any, hidden: Any, targets: Any) -> Run:
    """Importance sampling from our alias table, with sparse gradients and `SparseAdam`."""
    count, size = head.num_samples, head.vocab_size
    table = torch.randn(size, head.dim, device=DEVICE).mul_(head.dim**-0.5).requires_grad_()
    bias = tensor(head.initial_bias[:, None], requires_grad=True)
    stay, aliases = tensor(np.float32(head.thresholds) / 2**32), tensor(head.aliases).long()
    log_expected = tensor(head.log_q) + np.log(count)
    h, y = tensor(hidden, requires_grad=True), tensor(targets).long()
    optimizer, first = torch.optim.SparseAdam([table, bias]), torch.zeros_like(y)

    def run() -> float:
        columns = torch.randint(size, (count,), device=DEVICE)
        samples = columns.where(torch.rand(count, device=DEVICE) < stay[columns], aliases[columns])
        ids = torch.cat([y, samples])
        own, others = functional.embedding(ids, table, sparse=True).split([len(y), count])
        biases = functional.embedding(ids, bias, sparse=True).squeeze(1).split([len(y), count])
        logits = functional.linear(h, others, biases[1] - log_expected[samples])
        logits.masked_fill_(samples == y[:, None], -torch.inf)
        target_logits = (h * own).sum(1) + biases[0]
        loss = functional.cross_entropy(torch.cat([target_logits[:, None], logits], 1), first)
        optimizer.zero_grad()
        h.grad = None
        loss.backward()
        optimizer.step()
        return loss.item()

    return run
