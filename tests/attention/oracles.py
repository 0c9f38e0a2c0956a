"""Attention in float64 NumPy, one query at a time, over only the keys that it sees."""

import numpy as np


def _softmax(z):
    return np.exp(z - z.max()) / np.exp(z - z.max()).sum()


def _sparsemax(z):
    ordered = np.sort(z)[::-1]
    taus = (ordered.cumsum() - 1) / np.arange(1, len(z) + 1)
    return np.maximum(z - taus[ordered > taus][-1], 0)


def entmax(z, alpha=1.5):
    x = (alpha - 1) * z
    low, high = x.max() - 1, x.max()
    for _ in range(7):  # Each round cuts the interval that holds τ into 256.
        taus = low + (high - low) * np.arange(257) / 256
        p = np.maximum(x - taus[:, None], 0) ** (1 / (alpha - 1))
        last = max(0, np.count_nonzero(p.sum(1) >= 1) - 1)
        low, high = taus[last : last + 2]
    return p[last]


def _adaptive_temperature(z):
    p = _softmax(z)
    h = -(p * np.log(p + 1e-300)).sum()
    t = max(1, np.polyval([-0.037, 0.481, -2.3, 4.917, -1.791], h)) if h > 0.5 else 1
    return _softmax(t * z)


def _softpick(z):
    return np.maximum(np.expm1(z), 0) / (np.abs(np.expm1(z)).sum() or 1)


def _z(q, k):
    return k @ q / np.sqrt(len(q))


def _cos(q, k):
    return k @ q / np.linalg.norm(k, axis=1) / np.linalg.norm(q)


SCORES = {
    "none": lambda q, k: k @ q,
    "sqrt_d": _z,
    "mup": lambda q, k: k @ q / len(q),
    "log_n": lambda q, k: np.log(len(k)) * _z(q, k),
    "entropy_invariant": lambda q, k: np.log(len(k)) / np.log(512) * _z(q, k),
    "clipped_log_n(train_length=3)": lambda q, k: max(1, np.log(len(k)) / np.log(3)) * _z(q, k),
    "ssmax(s=0.7)": lambda q, k: 0.7 * np.log(len(k)) * _z(q, k),
    "yarn": lambda q, k: (1 + 0.1 * np.log(4)) ** 2 * _z(q, k),
    "cosine": lambda q, k: 10 * _cos(q, k),
    "cosine(gain=2, log_n=True, exponent=0.25)": lambda q, k: (
        2 * np.log(len(k)) * len(k) ** 0.25 * _cos(q, k)
    ),
    "fixed(scale=0.3)": lambda q, k: 0.3 * k @ q,
    "power_n(exponent=0.7)": lambda q, k: len(k) ** 0.7 * _z(q, k),
    "adaptive_scalable(beta=0.5, gamma=-1.5, delta=0.25)": lambda q, k: (
        (0.25 + 0.5 * np.log(len(k) + 1) ** -1.5) * _z(q, k)
    ),
}
WEIGHTS = {
    "softmax": _softmax,
    "soft_cap(cap=2)": lambda z: _softmax(2 * np.tanh(z / 2)),
    "sink(logit=0.5)": lambda z: np.exp(z) / (np.exp(0.5) + np.exp(z).sum()),
    "sparsemax": _sparsemax,
    "entmax": entmax,
    "sigmoid": lambda z: 1 / (1 + len(z) * np.exp(-z)),
    "adaptive_temperature": _adaptive_temperature,
    "softpick": _softpick,
}


def stick_breaking(z):
    shares = 1 / (1 + np.exp(-z))
    return [share * np.prod(1 - shares[j + 1 :]) for j, share in enumerate(shares)]


def pairs(
    shape,
    mask=True,
    bias=0.0,
    causal=False,
    window=(None, None),
    segment_ids=None,
    key_lengths=None,
    query_offset=None,
    alibi_slopes=0.0,
):
    """`attend`'s options as one dense mask and one dense bias."""
    queries, keys = shape[2:]
    offset = np.reshape(keys - queries if query_offset is None else query_offset, (-1, 1, 1, 1))
    ahead = np.arange(keys) - (offset + np.arange(queries)[:, None])
    left, right = (np.inf if side is None else side for side in window)
    bias = np.asarray(bias, np.float64)
    mask = mask & (bias != -np.inf) & (-left <= ahead) & (ahead <= (0 if causal else right))
    if key_lengths is not None:
        mask = mask & (np.arange(keys) < np.reshape(key_lengths, (-1, 1, 1, 1)))
    if segment_ids is not None:
        of_queries, of_keys = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        mask = mask & (of_queries[:, None, :, None] == of_keys[:, None, None])
    bias = bias - np.reshape(alibi_slopes, (-1, 1, 1)) * abs(ahead)
    return np.broadcast_to(mask, shape), np.broadcast_to(bias, shape)


def weights(q, k, scaling="sqrt_d", normalizer="softmax", score_mod=None, **options):
    q, k = np.asarray(q, np.float64), _for_each_head(k, q)
    result = np.zeros((len(q), q.shape[2], q.shape[1], k.shape[1]))
    mask, bias = pairs(result.shape, **options)
    normalize = (
        stick_breaking if normalizer == "stick_breaking" else WEIGHTS.get(normalizer, normalizer)
    )
    for b, h, i in np.ndindex(result.shape[:3]):
        if (seen := mask[b, h, i]).any():
            scores = SCORES[scaling](q[b, i, h], k[b, seen, h])
            if score_mod:
                scores = score_mod(scores, b, h, i + k.shape[1] - q.shape[1], np.flatnonzero(seen))
            scores = scores + bias[b, h, i, seen]
            result[b, h, i, seen] = normalize(scores)
    return result


def attend(q, k, v, scaling="sqrt_d", normalizer="softmax", mask=True, **options):
    p = weights(q, k, scaling, normalizer, mask=mask, **options)
    return np.einsum("bhqk,bkhd->bqhd", p, _for_each_head(v, q))


def slope(function, inputs, directions, step=1e-6):
    """The derivative of `function(**inputs)` along a direction for some of them."""

    def moved(by):
        changed = {name: np.float64(inputs[name]) + by * d for name, d in directions.items()}
        return function(**inputs | changed)

    return (moved(step) - moved(-step)) / (2 * step)


def _for_each_head(x, q):
    return np.repeat(np.asarray(x, np.float64), q.shape[2] // x.shape[2], 2)
