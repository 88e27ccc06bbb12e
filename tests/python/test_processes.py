"""Runs that meet Ctrl-C, a fork or too little memory."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from tensorrt_script import Script, addresses, bind

import quenchrt

LOOP = """(float[4] x, int64 n) => (float[4] y) { y = Loop(n, yes, x) <body =
    b (int64 i, bool c, float[4] s) => (bool d, float[4] t) { d = Identity(c)  t = Sin(s) }> }"""


@contextmanager
def expecting_ctrl_c():
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def test_ctrl_c_stops_a_loop(write_model, device):
    engine = quenchrt.build(write_model(LOOP, yes=np.array(True)), device=device, effort=0)
    x = np.ones(4, np.float32)
    with expecting_ctrl_c():
        engine.run({"x": x, "n": np.array(2**31 - 1)})
    np.testing.assert_allclose(engine.run({"x": x, "n": np.array(1)})["y"], np.sin(x), 1e-6)


@pytest.mark.usefixtures("auto_device")
def test_ctrl_c_stops_a_loop_in_tensorrt(write_model):
    context = Script(write_model(LOOP, yes=np.array(True))).engine().create_execution_context()
    tensors = bind(context, x=np.ones(4), n=2**31 - 1)
    with expecting_ctrl_c():
        context.execute_v2(addresses(tensors))


@pytest.mark.usefixtures("auto_device")
def test_ctrl_c_stops_a_plain_run_on_the_cpu(write_model):
    links = " ".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(500))
    path = write_model(f"(float[1024,1024] x0) => (x500) {{ {links} }}")
    context = Script(path).engine().create_execution_context()
    tensors = bind(context, x0=np.eye(1024))
    with expecting_ctrl_c():
        context.execute_v2(addresses(tensors))
    assert not tensors["x500"].any()


@pytest.mark.usefixtures("auto_device")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_runs_a_shape_that_another_thread_was_building_for(write_model):
    path = write_model("(float[n] x) => (y) { y = Neg(x) }")
    x = np.ones(2, np.float32)
    # Each fork comes at another point of the other thread's build.
    for _ in range(20):
        engine = quenchrt.build(path, shapes={"x": (1,)})
        thread = threading.Thread(target=engine.run, args=({"x": x},))
        thread.start()
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(int((engine.run({"x": x})["y"] != -x).any()))
        thread.join()
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("kind", ["numpy", "torch", "cupy"])
@pytest.mark.parametrize("side", [2**20, 2**31 - 1])
def test_an_output_too_large_is_an_error(write_model, device, kind, side):
    path = write_model("(float[1] x, int64[2] shape) => (y) { y = Expand(x, shape) }")
    engine = quenchrt.build(path, device=device, effort=0)
    if kind == "cupy" and device == "cpu":
        pytest.skip("needs a GPU")
    convert = {
        "numpy": lambda: np.asarray,
        "torch": lambda: lambda x: torch.tensor(x, device=device),
        "cupy": lambda: pytest.importorskip("cupy").asarray,
    }[kind]()
    x = convert(np.ones(1, np.float32))
    with pytest.raises(quenchrt.Error):
        engine.run({"x": x, "shape": convert(np.array([side, side]))})
    assert engine.run({"x": x, "shape": convert(np.array([2, 3]))})["y"].sum() == 6
