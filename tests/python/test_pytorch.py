"""quenchrt.compile and torch.compile(backend="quench"). Eager PyTorch is the judge.

An export takes about a second, so each test makes the most of its own.
"""

import copy
import ctypes
import dataclasses
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quenchrt
from quenchrt._torch import variant
from quenchrt._torch.watch import WeightWatch


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # With a handler, which pytest would give it, PyTorch writes out every graph that it makes.
    trace = logging.getLogger("torch.__trace")
    monkeypatch.setattr(trace, "handlers", [])
    monkeypatch.setattr(trace, "addHandler", lambda handler: None)
    with torch.no_grad():
        yield


@pytest.fixture
def engines(monkeypatch):
    """Those that have been built for traces."""
    built = []

    def build(*args, **kwargs):
        built.append(quenchrt.build(*args, **kwargs))
        return built[-1]

    monkeypatch.setattr(variant, "build", build)
    return built


@pytest.fixture
def runs(monkeypatch):
    """For each run of an engine, whether it came before Dynamo's guards. The CPU's may too."""
    were_early, launch = [], variant.Variant.launch

    def noting(self, values):
        were_early.append(sys._getframe(1).f_code.co_name == "launch_early")
        return launch(self, values)

    monkeypatch.setattr(variant.Variant, "launch", noting)
    monkeypatch.setattr(variant, "_is_asynchronous", lambda device: True)
    return were_early


def through_dynamo(module, example=None, **arguments):
    return torch.compile(module, backend="quench", options={"precision": "fp32"}, **arguments)


def directly(module, example, **arguments):
    return quenchrt.compile(module, example, "fp32", **arguments)


both_forms = pytest.mark.parametrize("compiled", [directly, through_dynamo])


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def small(device):
    return nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).to(device).eval()


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, batch, shift, *, scale=1.0, mask=None):
        features = self.conv(batch["image"]) * scale + shift
        first, second = batch["pair"]
        return Result(features.mean((2, 3)), {"pair": [first - second, None], "mask": ~mask})


@both_forms
def test_nested_arguments_and_results(compiled, device, engines, runs):
    module = Nested().to(device).eval()

    def arguments():
        image, first, second = (torch.randn(2, 3, 6, 6, device=device) for _ in range(3))
        batch = {"image": image, "pair": (first, second)}
        return {"batch": batch, "shift": torch.randn(()), "scale": 0.5, "mask": image > 0}

    example = arguments()
    example["batch"]["pair"] = (example["batch"]["image"],) * 2
    fast, call = compiled(module, example), arguments()
    expected = module(**call)
    for result in fast(**call), fast(call.pop("batch"), **dict(reversed(call.items()))):
        assert type(result) is Result
        assert_close(vars(result), vars(expected))
    assert len(engines) == 1
    assert engines[0].device.startswith(device)


@pytest.mark.parametrize(
    ("compiled", "dtype", "tolerance"),
    [(directly, torch.bfloat16, 5e-2), (through_dynamo, torch.float16, 1e-2)],
)
def test_half_modules(compiled, dtype, tolerance, device, engines):
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(device, dtype).eval()
    x = torch.randn(2, 5, 16, dtype=dtype, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    inputs = x, None, padding
    assert_close(compiled(module, inputs)(*inputs), module(*inputs), tolerance)
    assert len(engines) == 1


def test_multi_head_attention_is_one_engine(device, engines):
    module = nn.MultiheadAttention(8, 2, batch_first=True).to(device).eval()
    x, mask = torch.randn(2, 5, 8, device=device), torch.ones(5, 5, device=device).triu(1).bool()

    def function(x):
        return module(x, x, x, attn_mask=mask)

    assert_close(through_dynamo(function)(x), function(x))
    assert len(engines) == 1


def test_attention_masks_mean_what_they_do_in_pytorch(device):
    def attend(q, k, sees_nothing, over_keys):
        return [
            F.scaled_dot_product_attention(q, k, k, sees_nothing, enable_gqa=True),
            F.scaled_dot_product_attention(q, q, q, over_keys),
            F.scaled_dot_product_attention(q[0], q[1], q[1], is_causal=True),
            F.scaled_dot_product_attention(q.unflatten(1, (2, 2)), k[0], k[1], sees_nothing | True),
        ]

    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    inputs = q, k, torch.ones(5, 5).tril(-1).bool(), torch.randn(5, 1)
    on_device = [x.to(device) for x in inputs]
    fast = directly(attend, on_device)
    assert_close([y.cpu() for y in fast(*on_device)], attend(*inputs))


def test_convolutions_in_three_dimensions(device):
    def function(x, weight, bias):
        return [
            F.conv3d(x, weight, None, (1, 2, 1), 1, groups=2),
            F.conv3d(x[0], weight, bias, dilation=(1, 1, 2), groups=2),
            F.conv3d(x, weight, padding="same", groups=2),
        ]

    inputs = [torch.randn(shape, device=device) for shape in ((2, 4, 4, 5, 6), (6, 2, 3, 3, 3), 6)]
    assert_close(directly(function, inputs)(*inputs), function(*inputs))


def test_sizes_that_vary_become_dynamic(device, engines):
    def function(x, count):
        return (x.sum(0) if x.shape[0] < 10 else x.amax(0)) * count

    fast = directly(function, (torch.ones(2, 3, device=device), 2))
    for rows, built in (2, 1), (3, 2), (9, 2), (2, 2), (10, 3), (40, 3):
        x = torch.randn(rows, 3, device=device)
        assert_close(fast(x, rows), function(x, rows))
        assert len(engines) == built


def test_dynamo_may_pass_sizes_and_floats_as_inputs(device, engines):
    module = nn.GroupNorm(2, 4).to(device)

    def function(x, count):
        return module(x).view(len(x), -1) * count

    fast = through_dynamo(function, dynamic=True)
    for shape, count in ((2, 4, 3), 6), ((5, 4, 7), 9):
        x = torch.randn(shape, device=device)
        assert_close(fast(x, count), function(x, count))
    assert len(engines) == 1


@pytest.mark.parametrize(
    "sizes",
    [
        {"shapes": {"input": ((1, 8), (4, 8), (16, 8))}},
        {"dynamic_shapes": ({0: torch.export.Dim("batch", max=16)},)},
    ],
)
def test_declared_sizes_are_ready_beforehand(sizes, device, engines):
    module = small(device)
    fast = directly(module, torch.ones(1, 8, device=device), **sizes)
    engines.clear()
    for rows in 1, 2, 16, 7:
        x = torch.randn(rows, 8, device=device)
        assert_close(fast(x), module(x))
    assert not engines
    assert_close(fast.engine.run({"input": x})["output"], module(x))


def merge_adapter(module):
    module[0].weight.data += 1


CHANGES = [
    lambda module: module[0].bias.add_(1),
    merge_adapter,
    lambda module: module[1].running_mean.data.add_(1),
    lambda module: module[1].running_var.data.add_(1),
    lambda module: setattr(module[1].bias, "data", module[1].bias + 1),
    lambda module: setattr(module[1], "weight", nn.Parameter(module[1].weight * 2)),
    lambda module: module.load_state_dict(small("cpu").state_dict()),
]


def test_changed_weights_are_followed(device, engines, runs):
    module, x = small(device), torch.randn(3, 8, device=device)
    module[1].running_var = torch.from_numpy(np.ones(4, np.float32)).to(device)
    forms = [directly(module, x), through_dynamo(module)]
    for change in [lambda module: None, *CHANGES]:
        change(module)
        for fast in forms:
            assert_close(fast(x), module(x))

    engines.clear()
    for weight in module.parameters():
        weight.data_ptr()  # Could be for a write, but is not.
    for fast in forms:
        assert_close(fast(x), module(x))
    assert not engines


def from_a_mapped_file(values, folder):
    torch.save(values, folder / "weights.pt")
    return torch.load(folder / "weights.pt", mmap=True)


MEMORIES = {
    "its own": lambda values, _: values,
    "a mapped file": from_a_mapped_file,
    "NumPy's": lambda values, _: torch.from_numpy(values.numpy().copy()),
    "shared": lambda values, _: values.share_memory_(),
    "part of a buffer": lambda values, _: torch.cat([values, -values, values])[64:128],
}
SMALL_CHANGES = {
    "first element": lambda weight: weight.data[0, 0].add_(1),
    "last element": lambda weight: weight.data[-1, -1].add_(1),
    "transposed": lambda weight: setattr(weight, "data", weight.data.T),
    "cut": lambda weight: setattr(weight, "data", weight.data[:-1]),
    "retyped": lambda weight: setattr(weight, "data", weight.data.half()),
    "swapped": lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(-weight)),
}


@pytest.mark.parametrize("change", SMALL_CHANGES)
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_small_change_through_data_is_seen(memory, change, device, tmp_path):
    values = MEMORIES[memory](torch.randn(64, 64), tmp_path)
    weights = [nn.Parameter(torch.ones(3, device=device)), nn.Parameter(values.to(device))]
    watch = WeightWatch(weights)
    assert watch.is_quiet(weights)
    SMALL_CHANGES[change](weights[1])
    assert not watch.is_quiet(weights)
    assert watch.changed(weights) == {1}


def test_a_write_through_an_old_pointer_is_seen_if_it_is_declared():
    weights = [nn.Parameter(torch.zeros(3))]
    address = weights[0].data_ptr()
    watch = WeightWatch(weights)
    ctypes.c_float.from_address(address).value = 1
    torch.autograd.graph.increment_version(weights[0])
    assert not watch.is_quiet(weights) and watch.changed(weights) == {0}


def test_new_strides_of_many_axes_are_seen(device):
    weights = [nn.Parameter(torch.randn((2,) * 6, device=device))]
    watch = WeightWatch(weights)
    weights[0].data = weights[0].data.transpose(4, 5)
    assert not watch.is_quiet(weights) and watch.changed(weights) == {0}


def test_a_move_within_a_buffer_is_seen(device):
    flat = torch.randn(8, device=device)
    weights = [nn.Parameter(flat[:4])]
    watch = WeightWatch(weights)
    weights[0].data = flat[4:]
    assert not watch.is_quiet(weights) and watch.changed(weights) == {0}


def test_a_numpy_view_is_watched_for_as_long_as_it_lives(caplog):
    weights = [nn.Parameter(torch.zeros(1 << 20))]
    watch = WeightWatch(weights)
    view = weights[0].detach().numpy()
    assert not watch.is_quiet(weights) and not watch.changed(weights)
    assert "compares 4 MB" in caplog.text
    view[7] = 1
    assert not watch.is_quiet(weights) and watch.changed(weights) == {0}
    view[7] = 0
    del view
    assert not watch.is_quiet(weights) and not watch.changed(weights)
    assert watch.is_quiet(weights) and torch._C._is_cow_tensor(weights[0])


@both_forms
def test_a_mapped_checkpoint_is_followed_without_comparing_it(compiled, tmp_path, caplog):
    module = nn.Sequential(nn.Embedding(4096, 128), nn.Linear(128, 4096, bias=False)).eval()
    module[1].weight = module[0].weight
    module.load_state_dict(from_a_mapped_file(module.state_dict(), tmp_path), assign=True)
    x = torch.tensor([5, 6])
    fast = compiled(module, x)
    fast(x)
    module[0].weight.data[5] = 1
    assert torch.equal(module[0].weight, module[1].weight)
    assert_close(fast(x), module(x))
    assert "compares" not in caplog.text


def test_a_trace_is_not_taken_for_a_numpy_view(caplog):
    module = nn.Linear(1024, 512)
    module.weight.detach().numpy()
    through_dynamo(module)(torch.randn(1024))
    assert "compares" not in caplog.text


def test_a_weight_that_keeps_changing_becomes_an_input(device, engines):
    module, x = small(device), torch.randn(3, 8, device=device)
    fast = directly(module, x)
    for _ in range(5):
        merge_adapter(module)
        assert_close(fast(x), module(x))
    assert len(engines) == 3


def test_like_modules_keep_their_own_weights(device, engines, runs):
    modules, x = [small(device), small(device)], torch.randn(3, 8, device=device)
    for module in modules * 2:
        assert_close(through_dynamo(module)(x), module(x))
    assert len(engines) == 2
    assert runs == [False, False, True, True]


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3))
        self.negates = False

    def forward(self, pair, **named):
        y = pair[0] * self.scale + named["shift"]
        return -y if self.negates else y


def test_a_run_before_the_guards_counts_only_if_they_pass(device, runs):
    module, x = Switched().to(device), torch.randn(3, device=device)
    fast = through_dynamo(module)

    def runs_of_a_call():
        runs.clear()
        x.add_(1)
        shift = torch.randn(3, device=device)
        assert_close(fast([x], shift=shift), module([x], shift=shift))
        return runs

    assert runs_of_a_call() == [False]
    assert runs_of_a_call() == [True]
    torch.compile(module, backend="eager")([x], shift=-x)
    assert runs_of_a_call() == [True]
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert runs_of_a_call() == [True]
    module.scale.data[1] = 5
    assert runs_of_a_call() == [True, False]
    module.negates = True
    assert runs_of_a_call() == [True, False]
    assert runs_of_a_call() == [True]
    module.negates = False
    assert runs_of_a_call() == [True, False]
    for module.negates in True, False:
        assert runs_of_a_call() == [False]


def test_ctrl_c_during_a_run_before_the_guards_is_not_lost(monkeypatch, runs):
    def interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    fast, x = through_dynamo(lambda x: -x), torch.ones(3)
    fast(x)
    monkeypatch.setattr(quenchrt.Engine, "_run_checked", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fast(x)
    assert_close(fast(x), -x)
    assert runs == [False, True]


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, y):
        self.total.add_(x)
        x[1:].mul_(2)
        return self.total + y


@both_forms
def test_changes_in_place_are_made(compiled, device, engines, runs):
    module, twin = Accumulator().to(device).eval(), Accumulator().to(device).eval()
    x, y = torch.randn(2, 3, device=device).unbind()
    x, x_twin = x.clone(), x.clone()
    fast = compiled(module, (x, y))
    for _ in range(2):
        assert_close((fast(x, y), x, module.total), (twin(x_twin, y), x_twin, twin.total))
    assert len(engines) == 1
    assert_close(fast(x, x[:]), twin(x_twin, x_twin[:]))


def test_views_and_strides_survive_a_graph_break(device, engines):
    def function(x):
        y = x.T + 1
        row, column = x[0], y[:, 1:].relu_().unsqueeze(0)
        torch._dynamo.graph_break()
        row.zero_()
        column.neg_()
        return y.T.view(-1)

    x = torch.randn(3, 4, device=device)
    twin = x.clone()
    assert_close((through_dynamo(function)(x), x), (function(twin), twin))
    assert engines


@torch.library.custom_op("quench_tests::rotate", mutates_args=())
def rotate(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1)


rotate.register_fake(torch.empty_like)


def test_what_cannot_be_exported_runs_in_pytorch(device, engines, caplog):
    def function(x):
        return rotate(x.exp()).exp() + x

    x = torch.randn(4, device=device)
    assert_close(through_dynamo(function)(x), function(x))
    assert "leaves rotate" in caplog.text
    assert all(engine.device.startswith(device) for engine in engines[-2:])
    assert [len(engine.inputs) for engine in engines[-2:]] == [1, 2]
    with pytest.raises(quenchrt.Error, match="rotate"):
        directly(function, x)


@both_forms
def test_gradients_are_left_to_pytorch(compiled, device, caplog):
    module, x = small(device), torch.randn(3, 8, device=device, requires_grad=True)
    fast = compiled(module, x)
    with torch.enable_grad():
        gradients = (torch.autograd.grad(f(x).sum(), [x, module[0].bias]) for f in (fast, module))
        assert_close(*gradients)
    assert "needs gradients" in caplog.text


def test_an_engine_refuses_a_backward_pass(device):
    module, x = small(device), torch.randn(3, 8, device=device)
    with torch.enable_grad():
        y = directly(module, x)(x)
        assert_close(y, module(x))
        with pytest.raises(quenchrt.Error, match="computes no gradients"):
            y.sum().backward()


def test_samples_serve_every_build(device):
    module, x = small(device), torch.randn(3, 8, device=device)
    fast = quenchrt.compile(module, x, "int8", samples=({"input": x} for _ in range(2)))
    module[0].bias.add_(1)
    assert_close(fast(x), module(x), 5e-2)
    assert fast.engine.precision == "int8"


def test_stands_in_for_its_module(device):
    with torch.inference_mode():
        module, x = small(device), torch.randn(3, 8, device=device)
        module.config = "mine"
        fast = directly(module, x)
        assert fast.config == "mine"
        assert_close(nn.Sequential(copy.deepcopy(fast))(x), module(x))
        module[0].weight.mul_(2)
        assert_close(fast(x), module(x))
        with torch.autocast(device, torch.bfloat16):
            assert_close(fast(x), module(x), 5e-2)


def test_runs_on_the_current_stream(gpu):
    module, source = small(gpu), torch.randn(3, 8, device=gpu)
    for fast in directly(module, source), through_dynamo(module):
        fast(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            y = fast(source * 2)
        torch.cuda.synchronize()
        assert_close(y, module(source * 2))


def test_a_second_process_does_not_export_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("QUENCH_CACHE", str(tmp_path))
    module, x = nn.Linear(8, 4).eval(), torch.ones(3, 8)
    directly(module, x)
    script = """if True:
        import sys, torch, quenchrt
        module, x = torch.nn.Linear(8, 4).eval(), torch.ones(3, 8)
        torch.testing.assert_close(quenchrt.compile(module, x, "fp32")(x), module(x))
        assert "onnxscript" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)

    (entry,) = tmp_path.glob("torch-*")
    entry.write_bytes(entry.read_bytes()[:-1])
    with caplog.at_level(logging.WARNING):
        assert_close(directly(module, x)(x), module(x))
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, {}, "data-dependent"),
        (lambda x, y: x + y, {}, "missing a required argument"),
        (lambda x, y: x, {"kwargs": {"y": object()}}, "holds a object"),
        (lambda x, y: y.append(-x), {"kwargs": {"y": []}}, "changes a list"),
        (lambda x: -x, {"presicion": "fp16"}, "presicion"),
        (lambda x: -x, {"shapes": {"y": (1,)}}, 'names "y", but the inputs are x'),
        (lambda x: -x, {"dynamic_shapes": {"x": {2: "n"}}}, "names an axis"),
        (nn.BatchNorm1d(2), {}, r"eval\(\)"),
    ],
)
def test_refusals_name_the_cause(function, arguments, message):
    with pytest.raises(quenchrt.Error, match=message):
        directly(function, torch.ones(3, 2), **arguments)


@pytest.mark.parametrize("options", [{"precision": "fp17"}, {"fp17": True}])
def test_a_bad_option_is_not_taken_for_a_bad_graph(options):
    with pytest.raises(Exception, match="fp17"):
        torch.compile(lambda x: -x, backend="quench", options=options)(torch.ones(1))
