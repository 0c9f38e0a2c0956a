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
    for _ in range(52):
        tau = (low + high) / 2
        p = np.maximum(x - tau, 0) ** (1 / (alpha - 1))
        low, high = (tau, high) if p.sum() > 1 else (low, tau)
    return p


def _adaptive_temperature(z):
    p = _softmax(z)
    h = -(p * np.log(p + 1e-300)).sum()
    t = max(1, np.polyval([-0.037, 0.481, -2.3, 4.917, -1.791], h)) if h > 0.5 else 1
    return _softmax(t * z)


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
    "cosine(gain=2, log_n=True)": lambda q, k: 2 * np.log(len(k)) * _cos(q, k),
}
WEIGHTS = {
    "softmax": _softmax,
    "soft_cap(cap=2)": lambda z: _softmax(2 * np.tanh(z / 2)),
    "sink(logit=0.5)": lambda z: np.exp(z) / (np.exp(0.5) + np.exp(z).sum()),
    "sparsemax": _sparsemax,
    "entmax": entmax,
    "sigmoid": lambda z: 1 / (1 + len(z) * np.exp(-z)),
    "adaptive_temperature": _adaptive_temperature,
}


def weights(q, k, scaling, normalizer, mask, bias=0.0):
    q, k = np.asarray(q, np.float64), np.asarray(k, np.float64)
    result = np.zeros((len(q), q.shape[2], q.shape[1], k.shape[1]))
    mask, bias = np.broadcast_to(mask, result.shape), np.broadcast_to(bias, result.shape)
    for b, h, i in np.ndindex(result.shape[:3]):
        if (seen := mask[b, h, i]).any():
            scores = SCORES[scaling](q[b, i, h], k[b, seen, h]) + bias[b, h, i, seen]
            result[b, h, i, seen] = WEIGHTS[normalizer](scores)
    return result


def attend(q, k, v, scaling, normalizer, mask, bias=0.0):
    p = weights(q, k, scaling, normalizer, mask, bias)
    return np.einsum("bhqk,bkhd->bqhd", p, np.asarray(v, np.float64))
