"""Rule 4, for the compiler's own integers: 32 bits serve only where every intermediate fits."""

import numpy as np
import pytest

import quenchrt

F = np.float32


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("has_profile", [False, True])
def test_a_long_resize_reads_the_right_samples(model, mode, has_profile):
    have, want = 96000, 88211
    feeds = {"x": np.arange(have, dtype=F)[None, None], "like": np.zeros((1, 1, want), F)}
    shapes = {name: ((1, 1, 1), (1, 1, 99), array.shape) for name, array in feeds.items()}
    engine = model(
        f"""(float[1,1,n] x, float[1,1,m] like) => (float[1,1,m] y) {{
            s = Shape(like)
            y = Resize<mode = "{mode}", coordinate_transformation_mode = "asymmetric">(x, "", "", s)
        }}"""
    ).build("fp32", shapes=shapes if has_profile else None)

    expected = np.arange(want) * have / want
    tolerance = 0.51 if mode == "nearest" else 0.1
    np.testing.assert_allclose(engine.run(feeds)["y"].ravel()[:-1], expected[:-1], 0, tolerance)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_gpu_tensor_may_have_over_2_to_the_31_elements(gpu, is_fixed):
    torch = pytest.importorskip("torch")
    onnx = pytest.importorskip("onnx")
    rows, columns = 2**21 + 4099, 1024
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    size = rows if is_fixed else "n"
    graph = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        model (float16[{size},{columns}] x, float16[{columns},8] w) => (
            float16[{columns},{size}] turned, float16[{size},8] product, float16[{size}] most,
            float16[m] flat, int64 best
        ) <int64[1] one = {{1}}, int64[1] all = {{-1}}> {{
            n = Neg(x) turned = Transpose(n) product = MatMul(x, w)
            most = ReduceMax<keepdims = 0>(x, one)
            flat = Reshape(n, all) best = ArgMin<keepdims = 0>(flat)
        }}"""
    )
    generator = torch.Generator("cuda").manual_seed(0)
    x, w = (
        torch.randn(shape, generator=generator, device="cuda", dtype=torch.half)
        for shape in ((rows, columns), (columns, 8))
    )
    x[-2, 5] = 100

    y = quenchrt.build(graph.SerializeToString(), device=gpu, effort=0).run({"x": x, "w": w})

    assert y["best"].item() == (rows - 2) * columns + 5
    assert torch.equal(y["most"], x.amax(1))
    for part in slice(0, 5000), slice(rows - 5000, rows):
        assert torch.equal(y["turned"][:, part], -x[part].T)
        assert torch.equal(y["flat"].view(rows, columns)[part], -x[part])
        expected = x[part].float() @ w.float()
        torch.testing.assert_close(y["product"][part].float(), expected, rtol=2e-3, atol=2e-2)
