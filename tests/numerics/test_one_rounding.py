"""Rule 1: all readers that compare, select, round or index see the same number."""

import numpy as np
import pytest

F = np.float32
STEPS = [
    "{1} = Mul({0}, gain)",
    "{1} = Add({0}, mean)",
    "{1}_scaled = Mul({0}, gain) {1} = Add({1}_scaled, mean)",
    "{1} = Div({0}, gain)",
    "{1}_gate = Tanh({0}) {1} = Add({0}, {1}_gate)",
    "{1}_gate = Sigmoid({0}) {1} = Mul({0}, {1}_gate)",
    "{1} = LeakyRelu({0})",
    "{1}_total = ReduceMean({0}, first) {1} = Add({0}, {1}_total)",
]
SHAPES = [(3, 50257), (40000, 8), (300, 200), (5, 24), (64, 4100)]


class Grown:
    """A random formula `v` of a matrix, which a product also reads and so has stored in half."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        rows, columns = SHAPES[seed % len(SHAPES)]
        self.axis = int(rows < columns) if seed % 4 else int(random.integers(2))
        self.precision = ["fp16", "bf16", "fp16", "tf32"][seed % 4]
        has_product = random.random() < 0.5
        self.x = random.standard_normal((rows, 16 if has_product else columns), F)
        self.weights = {
            "w": random.standard_normal((16, columns), F) / 4,
            "u": random.standard_normal((columns, 8), F) / columns,
            "gain": random.uniform(0.3, 1.7, columns).astype(F) * F(random.choice([1, 1e-2])),
            "mean": F(random.choice([0, 0.37, 30])),
            "first": np.array([0]),
            "axis": np.array([self.axis]),
            "k": np.array([3]),
        }
        lines = ["v0 = MatMul(x, w)" if has_product else "v0 = Identity(x)"]
        count = random.integers(3)
        lines += [random.choice(STEPS).format(f"v{i}", f"v{i + 1}") for i in range(count)]
        self.text = " ".join([*lines, f"v = Identity(v{count}) other = MatMul(v, u)"])

    def run(self, model, outputs, ending):
        inputs = f"float[{','.join(map(str, self.x.shape))}] x"
        graph = f"({inputs}) => (float[a,b] other, {outputs}) {{{self.text} {ending}}}"
        return model(graph, **self.weights).build(self.precision).run({"x": self.x})


@pytest.mark.parametrize("seed", range(10))
def test_some_element_equals_the_maximum(model, seed):
    grown = Grown(seed)

    outputs = grown.run(model, "bool[c,d] y", "most = ReduceMax(v, axis) y = Equal(v, most)")

    assert outputs["y"].any(grown.axis).all()


@pytest.mark.parametrize("seed", range(10, 20))
def test_less_the_minimum_the_least_is_zero(model, seed):
    grown = Grown(seed)

    outputs = grown.run(model, "float[c,d] y", "least = ReduceMin(v, axis) y = Sub(v, least)")

    assert (outputs["y"].min(grown.axis) == 0).all()


@pytest.mark.parametrize("seed", range(20, 30))
def test_decisions_agree_with_the_values_that_are_given_out(model, seed):
    grown = Grown(seed)
    axis = grown.axis

    outputs = grown.run(
        model,
        "float[c,d] v, int64[e,f] best, bool[g,h] kept, float[i,j] whole",
        f"""best = ArgMax<axis = {axis}>(v)
            top, places = TopK<axis = {axis}>(v, k)
            bar = ReduceMin(top, axis)
            kept = GreaterOrEqual(v, bar)
            whole = Floor(v)""",
    )

    v = outputs["v"]
    np.testing.assert_array_equal(outputs["best"], v.argmax(axis, keepdims=True))
    np.testing.assert_array_equal(outputs["kept"], v >= np.sort(v, axis).take([-3], axis))
    np.testing.assert_array_equal(outputs["whole"], np.floor(v))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_argmax_of_a_vocabulary_tells_close_logits_apart(model, normal, precision):
    x = normal(2, 50257)
    x[:, 123], x[:, 40000] = 8.1234, 8.1233

    y = model("(float[b,n] x) => (int64[b,1] y) {y = ArgMax<axis = 1>(x)}").run(precision, x=x)

    assert y.ravel().tolist() == [123, 123]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("shape", [(7, 40), (2, 60000)])
def test_a_softmax_of_huge_scaled_scores_is_finite(model, normal, precision, shape):
    x = normal(*shape) * 3e4
    x[0] = -1e30
    softmax = model(
        "(float[b,n] x) => (float[b,n] y) {s = Mul(x, scale) y = Softmax(s)}", scale=F(0.0375)
    )

    np.testing.assert_allclose(softmax.run(precision, x=x), softmax.as_written(x=x), 1e-2, 1e-6)


def test_a_decision_in_a_later_segment_sees_the_same_numbers(model, normal):
    x = np.abs(normal(200, 48))
    peaks = model(
        """(float[b,48] x) => (float[b,48] d, float[k,48] y) {
            d = Div(x, peak)
            first = Gather<axis = 1>(d, zero)
            wanted = Cast<to = 9>(mask)
            any = Equal(first, first)
            rows = And(wanted, any)
            some = Compress<axis = 0>(d, rows)
            y = Floor(some)
        }""",
        peak=x[0],
        zero=0,
        mask=np.ones(200, np.int64),
    )

    np.testing.assert_array_equal(peaks.run("fp16", x=x), np.floor(x / x[0]))
