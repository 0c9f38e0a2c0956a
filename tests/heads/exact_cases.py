"""A linear layer with every option of the exact loss, and its slow float64 twin."""

import functools

import numpy as np
from scipy import special

from tests.heads.oracles import float64

ROWS, WORDS, DIM, BATCH = 40, 37, 8, (4, 6)


def layer(seed=0, dim=DIM):
    """`hidden, embedding, bias, targets, weights`. Some positions are masked, in both ways."""
    rng = np.random.default_rng(seed)
    targets, weights = rng.integers(WORDS, size=BATCH), rng.normal(0.7, 1, BATCH)
    targets[rng.random(BATCH) < 0.2], weights[rng.random(BATCH) < 0.1] = -100, 0
    arrays = rng.normal(size=(*BATCH, dim)), rng.normal(size=(ROWS, dim)), rng.normal(size=ROWS)
    return *map(np.float32, arrays), np.int32(targets), np.float32(weights)


def logits(hidden, table, bias=None, soft_cap=None, temperature=1, layout="vd", vocab_size=None):
    hidden, table, bias = float64((hidden, table, bias))
    z = hidden @ (table.T if layout == "vd" else table)[:, :vocab_size]
    z = z if bias is None else z + bias[:vocab_size]
    return (z if soft_cap is None else soft_cap * np.tanh(z / soft_cap)) / temperature


def token_stats(hidden, embedding, targets, **options):
    z = logits(hidden, embedding, **options)
    lists, log_p = targets.reshape(*z.shape[:-1], -1), special.log_softmax(z, axis=-1)
    log_prob = np.where(lists >= 0, np.take_along_axis(log_p, np.maximum(lists, 0), -1), 0)
    floats, live = (
        (special.logsumexp(z, -1), special.entr(np.exp(log_p)).sum(-1)),
        lists.max(-1) >= 0,
    )
    rest = *(np.where(live, x, 0) for x in floats), np.where(live, z.argmax(-1), -1)
    return log_prob.reshape(targets.shape), *rest


def linear_cross_entropy(
    hidden, embedding, targets, weights=1, reduction="mean", z_loss=0, label_smoothing=0, **options
):
    log_prob, log_z, *_ = token_stats(hidden, embedding, targets, **options)
    z = logits(hidden, embedding, **options)
    uniform = np.mean(z, axis=-1, where=z > -np.inf) - log_z
    losses = -(1 - label_smoothing) * log_prob - label_smoothing * uniform + z_loss * log_z**2
    return reduced(losses, weights * (targets >= 0), reduction)


def linear_kl(
    hidden,
    embedding,
    teacher_hidden,
    teacher_embedding,
    weights=1,
    reduction="mean",
    reverse=False,
    beta=None,
    **options,
):
    theirs = {k[8:]: options.pop(k) for k in list(options) if k.startswith("teacher_")}
    theirs |= {k: options[k] for k in ("temperature", "vocab_size") if k in options}
    p = special.softmax(logits(hidden, embedding, **options), axis=-1)
    q = special.softmax(logits(teacher_hidden, teacher_embedding, **theirs), axis=-1)
    losses = special.rel_entr(*((p, q) if reverse else (q, p))).sum(-1)
    if beta is not None:
        m = beta * q + (1 - beta) * p
        losses = (beta * special.rel_entr(q, m) + (1 - beta) * special.rel_entr(p, m)).sum(-1)
    return reduced(losses, weights * np.ones(losses.shape), reduction)


linear_jsd = functools.partial(linear_kl, beta=0.5)


def reduced(losses, weights, reduction):
    losses = weights * np.where(weights != 0, losses, 0)
    mean = losses.sum() / np.abs(weights).sum()
    return {"none": losses, "sum": losses.sum(), "mean": mean}[reduction]
