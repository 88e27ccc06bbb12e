"""Tensors on the GPU with more elements than a 32-bit index reaches."""

import numpy as np
import pytest
import torch

import quenchrt

ROWS, COLUMNS = 2**25 + 3, 64
WEIGHTS = np.random.default_rng(0).integers(-2, 3, (COLUMNS, COLUMNS)).astype(np.float16)

# Each works on rows by themselves, so that torch can judge a few of them.
CASES = {
    "pointwise": ("y = Neg(x)", torch.neg),
    "reduction": ("y = ReduceMax(x, last)", lambda x: x.amax(1, keepdim=True)),
    "softmax": ("y = Softmax(x)", lambda x: x.softmax(1)),
    "concat": ("y = Concat<axis = 1>(x, x)", lambda x: torch.cat([x, x], 1)),
    "gather": ("y = Gather<axis = 1>(x, last)", lambda x: x[:, 1:2]),
    "product": ("y = MatMul(x, w)", lambda x: x @ torch.tensor(WEIGHTS, device=x.device)),
}


@pytest.mark.parametrize("rows", [ROWS, "rows"], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("case", CASES)
def test_the_rows_at_both_ends_are_right(write_model, gpu, case, rows):
    if torch.cuda.mem_get_info()[0] < 8 * ROWS * COLUMNS:
        pytest.skip("needs 16 GiB of free GPU memory")
    node, reference = CASES[case]
    path = write_model(
        f"(float16[{rows},{COLUMNS}] x) => (y) {{ {node} }}", w=WEIGHTS, last=np.array([1])
    )
    torch.manual_seed(0)
    x = torch.randint(-4, 5, (ROWS, COLUMNS), dtype=torch.float16, device=gpu)
    y = quenchrt.build(path, device=gpu, effort=0).run({"x": x})["y"]
    for part in slice(1000), slice(-1000, None):
        torch.testing.assert_close(y[part], reference(x[part]))
    del x, y
    torch.cuda.empty_cache()
