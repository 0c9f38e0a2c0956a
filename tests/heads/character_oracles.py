"""The two character heads in float64. They read only parameters and spellings."""

import functools

import numpy as np

BEGIN, END, PAD = 0xFD, 0xFE, 0xFF


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def dense(layer, x):
    return x @ np.float64(layer["kernel"]) + np.float64(layer["bias"])


def cnn_features(params, spelling):
    """Each filter's largest response, for one padded row of symbols."""
    symbols = [BEGIN, *spelling] + [PAD] * (5 - len(spelling))
    embedded = np.float64(params["symbols"])[symbols]
    features = []
    for width in range(1, 7):
        windows = np.stack(
            [embedded[i : i + width].ravel() for i in range(len(symbols) - width + 1)]
        )
        features.append(np.tanh(dense(params[f"width_{width}"], windows)).max(axis=0))
    return np.concatenate(features)


def cnn_vectors(params, spellings):
    """Kim et al.'s word vectors."""
    x = np.stack([cnn_features(params, spelling) for spelling in spellings])
    t = sigmoid(dense(params["gate"], x) - 2)
    highway = t * np.maximum(dense(params["transform"], x), 0) + (1 - t) * x
    return highway @ np.float64(params["projection"])


def cnn_table(head, params):
    """`CNN(spelling of w) + M c_w` for every word."""
    table = cnn_vectors(params["cnn"], np.asarray(head.spellings))
    if "correction" in params:
        table += np.float64(params["correction"]) @ np.float64(params["correction_map"])
    return table


def char_lstm_log_softmax(words, params, hidden, closed):
    """Spells every word to its end, for words short enough not to be cut."""
    spellings = [(*word.encode(), END) for word in words]

    @functools.cache
    def after(prefix):
        """The state once BEGIN and the prefix are read, and the next symbol's log-probabilities."""
        if prefix:
            c, h, _ = after(prefix[:-1])
        else:
            c, h = np.split(dense(params["start"], np.float64(hidden)), 2, axis=1)
        x = np.tile(np.float64(params["symbols"][(BEGIN, *prefix)[-1]]), (len(hidden), 1))
        i, f, g, o = np.split(dense(params["gates"], np.hstack([x, h])), 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        logits, place = dense(params["output"], h), len(prefix)
        allowed = {other[place] for other in spellings if other[:place] == prefix}
        rivals = logits[:, sorted(allowed)] if closed else logits
        return c, h, logits - np.logaddexp.reduce(rivals, axis=1, keepdims=True)

    def log_prob(spelling):
        return sum(after(spelling[:place])[2][:, symbol] for place, symbol in enumerate(spelling))

    return np.stack([log_prob(spelling) for spelling in spellings], axis=1)
