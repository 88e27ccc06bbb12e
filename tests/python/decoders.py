"""Two layers of attention over a cache, in each way that exports spell it."""

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

STATE = {"present.*": "past.*"}
WIDTH, HEAD, LIMIT = 32, 16, 320
_CACHE = "batch,2,past,16"
_PAIRS = {f"{layer}.{part}": _CACHE for layer in "01" for part in ("key", "value")}

# Each has q@, k@ and v@ as [batch, heads, tokens, 16], and gives a@ likewise. @ is the layer.
_SOFTMAX = """
    s@ = MatMul(q@, keys@)
    m@ = Add(s@, bias)
    p@ = Softmax(m@)
    a@ = MatMul(p@, values@)
"""
_LAYERS = {
    "concat": """
        "present.@.key" = Concat<axis = 2>("past.@.key", k@)
        "present.@.value" = Concat<axis = 2>("past.@.value", v@)
        keys@ = Transpose<perm = [0,1,3,2]>("present.@.key")
        values@ = Identity("present.@.value")
    """
    + _SOFTMAX,
    "transposed": """
        old@ = Transpose<perm = [1,2,3,0]>("past.@.key")
        new@ = Transpose<perm = [0,1,3,2]>(k@)
        keys@ = Concat<axis = 3>(old@, new@)
        "present.@.key" = Transpose<perm = [3,0,1,2]>(keys@)
        values@ = Concat<axis = 2>("past.@.value", v@)
        "present.@.value" = Identity(values@)
    """
    + _SOFTMAX,
    "stacked": """
        old_k@ = Gather("past.@", zero)
        old_v@ = Gather("past.@", one)
        all_k@ = Concat<axis = 2>(old_k@, k@)
        values@ = Concat<axis = 2>(old_v@, v@)
        keys@ = Transpose<perm = [0,1,3,2]>(all_k@)
        first@ = Unsqueeze(all_k@, axis0)
        second@ = Unsqueeze(values@, axis0)
        "present.@" = Concat<axis = 0>(first@, second@)
    """
    + _SOFTMAX,
    "attention": """
        a@, "present.@.key", "present.@.value" =
            Attention(q@, k@, v@, bias, "past.@.key", "past.@.value")
    """,
    "tensor_scatter": """
        "present.@.key" = TensorScatter("past.@.key", k@, start)
        "present.@.value" = TensorScatter("past.@.value", v@, start)
        a@ = Attention(q@, "present.@.key", "present.@.value", bias)
    """,
    "group_query": """
        heads@, "present.@.key", "present.@.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 2>
            (flat_q@, flat_k@, flat_v@, "past.@.key", "past.@.value", last, total)
        split@ = Reshape(heads@, split)
        a@ = Transpose<perm = [0,2,1,3]>(split@)
    """,
}
SPELLINGS = list(_LAYERS)

_SPLIT = """
    flat_#@ = MatMul(x@, w#@)
    split_#@ = Reshape(flat_#@, split)
    #@ = Transpose<perm = [0,2,1,3]>(split_#@)
"""
_MERGE = """
    b@ = Transpose<perm = [0,2,1,3]>(a@)
    c@ = Reshape(b@, merge)
    x+ = Add(x@, c@)
"""
_LENGTHS = """
    length = ReduceSum<keepdims = 0>(mask, axis1)
    before = Sub(length, one)
    last = Cast<to = 6>(before)
    sizes = Shape(mask)
    longest = Gather(sizes, one)
    total = Cast<to = 6>(longest)
"""


class Decoder:
    def __init__(self, spelling):
        self.spelling = spelling
        self.caches = {
            "transposed": _PAIRS | {f"{layer}.key": "past,batch,2,16" for layer in "01"},
            "stacked": dict.fromkeys("01", f"2,{_CACHE}"),
            "tensor_scatter": dict.fromkeys(_PAIRS, f"batch,2,{LIMIT},16"),
        }.get(spelling, _PAIRS)
        others = {
            "group_query": "int64[batch,total] mask",
            "tensor_scatter": f"float[batch,1,tokens,{LIMIT}] bias, int64[batch] start",
        }.get(spelling, "float[batch,1,tokens,total] bias")
        inputs = "".join(f', float[{shape}] "past.{n}"' for n, shape in self.caches.items())
        outputs = inputs.replace('"past.', '"present.').replace("past,", "total,")
        layer = "".join(_SPLIT.replace("#", n) for n in "qkv") + _LAYERS[spelling] + _MERGE
        body = "".join(layer.replace("@", str(i)).replace("x+", f"x{i + 1}") for i in range(2))
        model = parser.parse_model(
            f"""<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>
            decoder (int64[batch,tokens] ids, {others}{inputs})
            => (float[batch,tokens,32] x2{outputs}) {{
                x0 = Gather(table, ids)
                {_LENGTHS if spelling == "group_query" else ""}
                {body}
            }}"""
        )
        self._random = np.random.default_rng(0)
        weights = {f"w{n}{i}": (WIDTH, WIDTH) for n in "qkv" for i in "01"} | {"table": (50, WIDTH)}
        constants = {n: self._random.standard_normal(s, np.float32) / 4 for n, s in weights.items()}
        constants |= {"split": [0, 0, 2, HEAD], "merge": [0, 0, WIDTH]}
        constants |= {"zero": 0, "one": 1, "axis0": [0], "axis1": [1]}
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
        )
        self.model = model.SerializeToString()

    def feeds(self, batch, past, tokens):
        """All but the state."""
        feeds = {"ids": self._random.integers(0, 50, (batch, tokens))}
        if self.spelling == "group_query":
            return feeds | {"mask": np.ones((batch, past + tokens), np.int64)}
        keys = past + tokens
        if self.spelling == "tensor_scatter":
            feeds["start"], keys = np.full(batch, past), LIMIT
        sees = np.arange(keys) <= past + np.arange(tokens)[:, None]
        bias = np.where(sees, np.float32(0), np.float32(-np.inf))
        return feeds | {"bias": np.tile(bias, (batch, 1, 1, 1))}

    def empty_state(self, batch):
        sizes = {"batch": batch, "past": 0}
        return {
            f"past.{name}": np.zeros([int(sizes.get(s, s)) for s in shape.split(",")], np.float32)
            for name, shape in self.caches.items()
        }

    def steps(self, batch, counts):
        """For each count of tokens: the feeds, and ONNX Runtime's result and next state."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        session = onnxruntime.InferenceSession(self.model, options)
        state, past = self.empty_state(batch), 0
        for tokens in counts:
            feeds = self.feeds(batch, past, tokens)
            result, *present = session.run(None, feeds | state)
            state, past = dict(zip(state, present, strict=True)), past + tokens
            yield feeds, result, state
