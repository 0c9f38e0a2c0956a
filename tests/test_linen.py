import flax.linen as nn
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import softmax_lab
from softmax_lab import heads, linen

KEY, COUNTS = jax.random.key(0), 2.0 ** -np.arange(9)
IDS = np.array([[0, 3, 8], [5, 5, 1]])


class Model(nn.Module):
    spec: str
    counts: np.ndarray | None = None

    @nn.compact
    def __call__(self, ids):
        head, hidden = linen.Head(self.spec, 9, self.counts, name="head"), nn.Embed(9, 4)(ids)
        return head(hidden, ids), head.log_prob(hidden, ids), head.top_k(hidden, 2)[1]


def test_the_module_is_the_functional_head_and_draws_from_its_stream():
    model = Model("sampled(num_samples=3)", COUNTS)
    variables = jax.jit(model.init)(KEY, IDS)
    assert set(variables["params"]["head"]) == {"embedding", "bias"}
    apply = jax.jit(lambda key: model.apply(variables, IDS, rngs={"sampling": key}))
    hidden = variables["params"]["Embed_0"]["embedding"][IDS]
    head = heads.make("full", counts=COUNTS, dim=4)
    expected = head.log_prob(variables["params"]["head"], hidden, IDS)
    np.testing.assert_allclose(apply(KEY)[1], expected, rtol=1e-6)
    assert apply(KEY)[0] != apply(jax.random.key(1))[0]


def test_saved_tables_win_over_the_modules_own_counts(tmp_path):
    variables = jax.jit(Model("tree", COUNTS).init)(KEY, IDS)
    expected = jax.jit(Model("tree", COUNTS).apply)(variables, IDS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", variables)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "saved", variables)
    apply = jax.jit(Model("tree").apply)
    for restored in (from_orbax, serialization.msgpack_restore(serialization.to_bytes(variables))):
        jax.tree.map(np.testing.assert_array_equal, apply(restored, IDS), expected)
    with pytest.raises(ValueError, match='"tables"'):
        apply({"params": variables["params"]}, IDS)


def test_a_head_file_keeps_types_and_refuses_what_it_cannot_read(tmp_path, monkeypatch):
    head, path = heads.make("full", counts=COUNTS, dim=4), tmp_path / "head.npz"
    params = {"embedding": np.ones((9, 4)).astype(jax.numpy.bfloat16), "bias": np.zeros(9, "f")}
    softmax_lab.save_head(path, head, params)
    assert softmax_lab.load_head(path)[1]["embedding"].dtype == jax.numpy.bfloat16
    monkeypatch.setattr("softmax_lab.head_file.FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        softmax_lab.load_head(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match="damaged"):
        softmax_lab.load_head(path)
