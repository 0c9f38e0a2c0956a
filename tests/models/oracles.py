"""The transformer in float64 NumPy, written from the papers."""

import math

import jax
import numpy as np

from tests.attention import oracles as attention_oracles

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
SLOPES = {"alibi": [1 / 4, 1 / 16, 1 / 64, 1 / 256], "alibi(share=0.5)": [1 / 16, 1 / 256, 0, 0]}
ROTARY = {  # The frequencies at head_dim=4, and whether a pair's coordinates are neighbours.
    "rotary": ([1, 0.01], False),
    "rotary(base=4, stretch=linear(factor=2), interleaved=True)": ([1 / 2, 1 / 4], True),
}


def random_variables(module, *inputs):
    """Drawn by NumPy, which needs no compilation, and with no gain at 1 or bias at 0."""
    random = np.random.default_rng(1)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def transformer(a, params, x):
    """The hidden states. It reads only the parameters that the options call for."""
    length = x.shape[1]
    behind = np.arange(length)[:, None] - np.arange(length)

    def linear(p, x, has_bias=a.biases == "all"):
        assert ("bias" in p) == has_bias
        return x @ p["weight"].T + p.get("bias", 0)

    def rms(p, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + a.layer_norm_eps) * p["scale"]

    def norm(p, x):
        assert ("bias" in p) == (a.norm_type == "layer" and a.biases == "all")
        return rms(p, x - (a.norm_type == "layer") * x.mean(-1, keepdims=True)) + p.get("bias", 0)

    def turned(x):
        frequencies, interleaved = ROTARY[a.positions]
        real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
        angles = np.arange(length)[:, None, None] * np.array(frequencies)
        z = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
        x[..., real], x[..., imaginary] = z.real, z.imag
        return x

    def attention(p, x):
        projected = [linear(p[name], x, a.biases != "none") for name in ("query", "key_value")]
        q, k, v = (
            part.reshape(*x.shape[:2], -1, a.head_dim)
            for part in (projected[0], *np.split(projected[1], 2, -1))
        )
        assert k.shape[2] == a.kv_heads
        q, k = (rms(p["query_norm"], q), rms(p["key_norm"], k)) if a.qk_norm else (q, k)
        q, k = (turned(q), turned(k)) if a.positions in ROTARY else (q, k)
        k, v = (np.repeat(part, a.heads // a.kv_heads, 2) for part in (k, v))
        mask = (behind >= 0 if a.causal else True) & (abs(behind) < (a.window or length))
        bias = -np.reshape(SLOPES.get(a.positions, 0), (-1, 1, 1)) * abs(behind)
        if a.positions == "relative":
            bias = params["positions"]["table"][np.clip(behind, -2, 2)].transpose(2, 0, 1)
        score_mod = None
        if a.positions == "hard_alibi(local=3)":
            mask = mask & (behind < np.array([1, 2, 3, length])[:, None, None])
        if a.positions == "forgetting":
            sums = np.log(sigmoid(x @ layer["positions"]["w"] + layer["positions"]["b"])).cumsum(1)
            bias = (sums[:, :, None] - sums[:, None]).transpose(0, 3, 1, 2)
        if a.positions == "scale_invariant(tau=2)":

            def score_mod(z, b, h, i, j):
                return z * np.sqrt(2 * np.log((i - j) / 2 + 1) + 1) - 2 * np.log((i - j) / 2 + 1)

        scaling = a.scaling
        if scaling == "cosine(learn_gain=True)":
            q, k = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in (q, k))
            q, scaling = q * p["scaling_gain"][:, None], "none"
        if scaling == "adaptive_scalable(beta=(0, 0, 1, 2), gamma=0.5)":
            beta = np.log1p(np.exp(x @ p["scaling_beta"].T) * np.expm1([0, 0, 1, 2]))
            gamma = 2 * np.tanh(x @ p["scaling_gamma"].T + np.arctanh(0.25))
            growth = np.log(mask.sum(-1, keepdims=True) + 1) ** gamma
            q, scaling = q * (1 + beta * growth)[..., None], "sqrt_d"
        mixed = attention_oracles.attend(
            q,
            k,
            v,
            scaling=scaling,
            normalizer=a.normalizer,
            mask=mask,
            bias=bias,
            score_mod=score_mod,
        ).reshape(*x.shape[:2], -1)
        return linear(p["output"], mixed * (sigmoid(linear(p["gate"], x)) if a.output_gate else 1))

    def feed_forward(p, x):
        hidden = linear(p["hidden"], x)
        if a.activation == "swiglu":
            gate = linear(p["gate"], x)
            return linear(p["output"], gate * sigmoid(gate) * hidden)
        return linear(p["output"], ACTIVATIONS[a.activation](hidden))

    x = x.astype(np.float64)
    if a.positions == "learnt":
        x = x + params["positions"]["table"][:length]
    for layer in (params[f"layer_{index}"] for index in range(a.layers)):
        for name, f in (("attention", attention), ("feed_forward", feed_forward)):
            gains = layer.get(f"{name}_residual", {}).get("norm")
            x = x + f(layer[name], norm(gains, x) if a.norm == "pre" else x)
            x = norm(gains, x) if a.norm == "post" else x
    return norm(params["final_norm"], x) if a.norm == "pre" else x
