"""Every head, slowly and obviously, in float64 NumPy."""

import functools

import jax
import numpy as np

from softmax_lab import variants
from tests.heads import character_oracles


def float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), tree)


def softplus(x):
    return np.logaddexp(0, x)


def logsumexp(z):
    return np.logaddexp.reduce(z, axis=-1)


def log_softmax(z):
    z = z - z.max(axis=-1, keepdims=True)
    return z - logsumexp(z)[..., None]


@jax.jit
def _draw(head, targets, key):
    return head.draw(targets, key)


class Oracle:
    """Works from the call string and the counts. Only trees and classes are read off the head."""

    def __init__(self, head, counts, words):
        call = variants.parse(head.spec)
        self.head, self.name, self.options, self.words = head, call.name, call.arguments, words
        self.counts = np.asarray(counts, np.float64)
        self.ranks = np.argsort(np.argsort(-self.counts, kind="stable"))
        if self.name == "cnn":
            self.objective = Oracle(head.objective, counts, words)

    def log_softmax(self, params, hidden):
        params, hidden = float64((params, hidden))
        if self.name == "cnn":
            return self.objective.log_softmax(self.cnn_rows(params), hidden)
        if self.name == "char_lstm":
            closed = self.options["closed"]
            return character_oracles.char_lstm_log_softmax(self.words, params, hidden, closed)
        if self.name in ("adaptive", "class_based", "tree", "differentiated"):
            return getattr(self, self.name)(params, hidden)
        logits = self.logits(params, hidden)
        return log_softmax(logits + np.log(self.q) if self.name == "negative_sampling" else logits)

    def logits(self, params, hidden):
        bias, cap = params.get("bias"), self.options.get("soft_cap")
        logits = hidden @ params["embedding"].T + (0 if bias is None else bias)
        return logits if cap is None else cap * np.tanh(logits / cap)

    def loss(self, params, hidden, targets, weights, key):
        live = (targets >= 0) & (weights > 0)
        losses = self.token_losses(*float64((params, hidden)), np.where(live, targets, -1), key)
        return np.sum(weights[live] * losses[live]) / np.sum(weights[live])

    def token_losses(self, params, hidden, targets, key):
        tokens = np.arange(len(targets))
        if self.name == "cnn":
            return self.objective.token_losses(self.cnn_rows(params), hidden, targets, key)
        if not self.head.stochastic and self.name != "self_normalized":
            return -self.log_softmax(params, hidden)[tokens, targets]
        logits = self.logits(params, hidden)
        log_z, target_logits = logsumexp(logits), logits[tokens, targets]
        if self.name == "self_normalized":
            return log_z - target_logits + self.options["alpha"] * log_z**2
        if self.name == "infrequent_normalization":
            alpha, gamma = self.options["alpha"], self.options["gamma"]
            ticks = (np.cumsum(targets >= 0) - 1) * gamma + float(jax.random.uniform(key))
            chosen = np.floor(ticks + gamma) > np.floor(ticks)
            return -target_logits + chosen * alpha / gamma * log_z**2
        samples, loss = (
            np.asarray(_draw(self.head, np.int32(targets), key)),
            getattr(self, self.name),
        )
        return np.array(
            [loss(z, y, samples) if y >= 0 else 0 for z, y in zip(logits, targets, strict=True)]
        )

    @functools.cached_property
    def q(self):
        proposal = variants.parse(self.options["proposal"])
        counts = np.maximum(self.counts, self.counts[self.counts > 0].min() / 2)
        masses = {
            "unigram": counts ** proposal.arguments.get("power", 0),
            "log_uniform": np.log((self.ranks + 2) / (self.ranks + 1)),
            "uniform": np.ones(len(counts)),
        }[proposal.name]
        return masses / masses.sum()

    def sampled(self, z, y, samples):
        corrected = z - np.log(len(samples) * self.q)
        return logsumexp(np.r_[z[y], corrected[samples[samples != y]]]) - z[y]

    def target_sampling(self, z, y, samples):
        return logsumexp(z[samples[samples >= 0]]) - z[y]

    def nce(self, z, y, samples):
        return self.negative_sampling(z - np.log(len(samples) * self.q), y, samples)

    def negative_sampling(self, z, y, samples):
        return softplus(-z[y]) + softplus(z[samples]).sum()

    def blackout(self, z, y, samples):
        p = np.exp(log_softmax((z - np.log(self.q))[np.r_[y, samples[samples != y]]]))
        return -np.log(p[0]) - np.log1p(-p[1:]).sum()

    def cnn_rows(self, params):
        table = character_oracles.cnn_table(self.head, params)
        return {"embedding": table, "bias": np.float64(self.head.objective.initial_bias)}

    def adaptive(self, params, hidden):
        first = log_softmax(hidden @ params["head"].T)
        frequent = (*self.options["cutoffs"], len(self.counts))[0]
        parts = [first[:, :frequent]]
        for i in range(len(self.options["cutoffs"])):
            tail = params[f"tail_{i + 1}"]
            logits = hidden @ tail["projection"].T @ tail["embedding"].T
            parts.append(first[:, [frequent + i]] + log_softmax(logits))
        return np.hstack(parts)[:, self.ranks]

    def differentiated(self, params, hidden):
        parts, start = [], 0
        for i, width in enumerate(self.options["widths"]):
            block, features = params[f"block_{i}"], hidden[:, start : start + width]
            if self.options["project"]:
                features = hidden @ block.get("projection", np.eye(hidden.shape[1])).T
            parts.append(features @ block["embedding"].T + block["bias"])
            start += width
        return log_softmax(np.hstack(parts))[:, self.ranks]

    def class_based(self, params, hidden):
        top, words = (
            hidden @ params[level]["embedding"].T + params[level]["bias"]
            for level in ("classes", "words")
        )
        classes = np.asarray(self.head.row_classes)
        possible = np.bincount(classes, params["words"]["bias"] > -np.inf) > 0
        top = log_softmax(np.where(possible, top, -np.inf))
        for label in np.flatnonzero(possible):
            own = classes == label
            words[:, own] = top[:, [label]] + log_softmax(words[:, own])
        return words[:, np.argsort(np.asarray(self.head.ids))]

    def tree(self, params, hidden):
        logits = hidden @ params["nodes"].T + params["bias"]
        edges, rows = np.asarray(self.head.edges), np.asarray(self.head.node_rows)
        result = np.zeros((len(hidden), len(self.counts)))
        for leaf, word in enumerate(np.asarray(self.head.ids)):
            node = len(self.counts) - 1 + leaf
            while edges[node] >= 0:
                node, is_right = divmod(edges[node], 2)
                result[:, word] -= softplus((-1 if is_right else 1) * logits[:, rows[node]])
        return result
