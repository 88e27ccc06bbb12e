"""Kernels that only large tensors get, on inputs that their fast forms do not expect."""

import numpy as np
import onnxruntime
import pytest

import quenchrt


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(engine, path, feeds):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, feeds)
    return np.linalg.norm(engine(**feeds) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("precision", "head"), [("fp16", 128), ("fp16", 40), ("tf32", 64)])
def test_attention_follows_scores_that_rise_past_its_maxima(write_model, gpu, precision, head):
    path = write_model(
        f"""(float[3,4,900,{head}] x) => (y) {{
            whole = Round(x)
            q, keys, v = Split<num_outputs = 3>(whole)
            k = Transpose<perm = [0,1,3,2]>(keys)
            dots = MatMul(q, k)
            scores = Mul(dots, root)
            p = Softmax(scores)
            y = MatMul(p, v)
        }}""",
        root=np.array(0.125, np.float32),
    )
    x = normal(3, 4, 900, head)
    x[1] *= np.repeat([1, 8, 100], 300)[:, None]
    engine = quenchrt.build(path, precision, device=gpu, effort=0)
    assert error(engine, path, {"x": x}) < 1e-3


def test_a_product_that_could_also_start_a_chain_takes_its_prologue(write_model, gpu, monkeypatch):
    path = write_model(
        """(float[9,8,125,125] x) => (y) {
            wide = Conv(x, widen)
            gates = GlobalAveragePool(wide)
            gated = Mul(wide, gates)
            narrow = Conv(gated, project)
            active = Relu(narrow)
            hidden = Conv(active, mix)
            positive = Relu(hidden)
            y = Conv(positive, last)
        }""",
        widen=normal(80, 8, 1, 1),
        project=normal(32, 80, 1, 1),
        mix=normal(32, 32, 1, 1, seed=2) / 8,
        last=normal(16, 32, 1, 1),
    )
    monkeypatch.setenv("QUENCH_TACTIC", "chain")
    engine = quenchrt.build(path, "fp16", device=gpu)
    x = normal(9, 8, 125, 125) + normal(9, 8, 1, 1, seed=1)
    assert error(engine, path, {"x": x}) < 2e-3
