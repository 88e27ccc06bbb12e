"""`quench profile`: its figures, its page in a browser, its trace, and NVTX ranges."""

import importlib.metadata
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright

MARKUP = '</script><img src=x onerror="document.title=1"><!-- /* page.js */ &amp;'


@pytest.fixture
def network(write_model):
    """A convolution, then a matrix product, then a softmax."""
    random = np.random.default_rng(0)
    path = write_model(
        """(float[2,8,10,10] x) => (float[2,16,8,5] y) {
            [window] c = Conv(x, w)
            [clip] r = Relu(c)
            [project] p = MatMul(r, m)
            [soften] y = Softmax(p)
        }""",
        w=random.standard_normal((16, 8, 3, 3), np.float32),
        m=random.standard_normal((8, 5), np.float32),
    )
    model = onnx.load(path)
    model.graph.node[1].name = MARKUP
    onnx.save(model, path)
    return path


@pytest.fixture
def profile(quench):
    def run(model, *options):
        return json.loads(quench("profile", model, "--seconds=0", "--json", *options).stdout)

    return run


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if program is None:
        pytest.skip("needs Chromium, which ./run-tests fetches on Debian")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a file, and at the end expects no errors and no other requests."""
    page = browser.new_page()
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def go(path):
        page.goto(path.as_uri())
        return page

    yield go
    assert (faults, len(requests)) == ([], 1)


def column(page, name):
    position = page.locator("#steps th").all_text_contents().index(name) + 1
    return page.locator(f"#steps tbody tr:visible td:nth-child({position})").all_text_contents()


def test_products_have_their_work_and_precision(network, profile):
    report = profile(network, "--device=cpu", "--precision=fp16")
    products = [step for step in report["steps"] if step["operations"] > 0]
    assert [(step["kind"], step["operations"], step["precision"]) for step in products] == [
        ("conv", 2 * (2 * 8 * 8) * (16 * 8 * 3 * 3), "fp16"),
        ("matmul", 2 * (2 * 16 * 8) * 8 * 5, "fp16"),
    ]
    assert all(step["compute_ms"] > 0 and step["memory_ms"] > 0 for step in products)


def test_steps_wait_for_their_inputs_and_blocks_never_collide(network, device, profile):
    report = profile(network, "--device", device)
    assert report["steps"][-1]["after"]
    for step in report["steps"]:
        for earlier in (report["steps"][i] for i in step["after"]):
            assert step["start_ms"] >= earlier["start_ms"] + earlier["ms"]

    assert len(report["arena"]) >= 2
    assert max(b["offset"] + b["bytes"] for b in report["arena"]) <= report["arena_bytes"]
    for a, b in itertools.permutations(report["arena"], 2):
        if a["first_step"] <= b["first_step"] <= a["last_step"]:
            assert (
                a["offset"] + a["bytes"] <= b["offset"] or b["offset"] + b["bytes"] <= a["offset"]
            )


def test_a_lookup_counts_only_the_rows_that_it_reads(write_model, profile):
    table = np.arange(1000 * 16, dtype="f4").reshape(1000, 16)
    model = write_model("(int64[3] i) => (float[3,16] y) { y = Gather(table, i) }", table=table)
    step = profile(model)["steps"][-1]
    assert (step["bytes"], step["operations"]) == (3 * 8 + 2 * (3 * 16 * 4), 0)


def test_the_page_shows_sorts_and_filters_the_steps(network, profile, visit, tmp_path):
    report = profile(network, "-o", tmp_path / "report.html", "--device=cpu")
    steps = report["steps"]
    page = visit(tmp_path / "report.html")
    assert page.locator(".bar").count() == len(steps)
    assert page.locator(".block").count() == len(report["arena"])
    assert page.locator(".bar").evaluate_all("all => all.map(bar => bar.offsetLeft)")[-1] > 0

    slowest_first = sorted(range(len(steps)), key=lambda i: -steps[i]["ms"])
    assert column(page, "Step") == [str(i) for i in slowest_first]
    for reverse in False, True:
        page.get_by_role("button", name="Kind").click()
        assert column(page, "Kind") == sorted((step["kind"] for step in steps), reverse=reverse)

    page.get_by_label("Filter").fill("RELU")
    assert (column(page, "Kind"), column(page, "Precision")) == (["conv"], ["fp32"])
    assert column(page, "Of roofline")[0].endswith("%")
    page.locator("#steps tbody tr:visible").click()
    assert page.locator(".bar.chosen").get_attribute("data-kind") == "conv"

    assert f"{MARKUP} (Relu)" in page.locator("#details").text_content()
    assert (page.title(), page.locator("img").count()) == ("model.onnx: Quench profile", 0)

    width = page.locator("#timeline").bounding_box()["width"]
    page.get_by_label("Zoom").fill("2")
    assert page.locator("#timeline").bounding_box()["width"] == pytest.approx(4 * width)


def test_the_memory_figures_agree(write_model, device, profile, visit, tmp_path):
    # No value fills its aligned place.
    graph = """(float[3,7] x) => (float[3,7] y) {
        a = MatMul(x, w)  r = Tanh(a)  b = MatMul(r, w)  s = Tanh(b)  y = MatMul(s, w)
    }"""
    model = write_model(graph, w=np.ones((7, 7), "f4"))
    page, trace = tmp_path / "report.html", tmp_path / "trace.json"
    report = profile(model, "-o", page, "--trace", trace, "--device", device)
    live = [step["live_bytes"] for step in report["steps"]]
    for step, count in enumerate(live):
        blocks = [b for b in report["arena"] if b["first_step"] <= step <= b["last_step"]]
        assert count == len({b["offset"] + i for b in blocks for i in range(b["bytes"])})
    assert 0 < max(live) < report["arena_bytes"]
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["args"]["live bytes"] for event in events if event["ph"] == "C"] == live

    shown = visit(page)
    arena = shown.locator("dt:text-is('Arena') + dd").text_content()
    assert shown.locator(".tick.size").last.text_content() == arena
    assert shown.locator("#memory-note").text_content().endswith(f"the arena takes {arena}.")


def test_steps_in_a_loop_are_not_held_to_the_roofline(write_model, profile, visit, tmp_path):
    model = write_model(
        """(int64 trips, float[4] x) => (float[4] y) {
            y = Loop(trips, "", x) <body = body (int64 i, bool go, float[4] a)
                => (bool on, float[4] b) { on = Identity(go)  [turn] b = Sin(a) }>
        }"""
    )
    steps = profile(model, "-o", tmp_path / "report.html")["steps"]
    assert [step["bytes"] for step in steps if "Sin" in step["operators"]] == [0]
    assert steps[-1]["bytes"] == 32
    page = visit(tmp_path / "report.html")
    page.get_by_label("Filter").fill("sin")
    assert column(page, "Limit") == ["\N{EN DASH}"]
    assert "NaN" not in page.locator("body").inner_text()


def test_the_trace_has_a_slice_for_each_step(network, profile, tmp_path):
    steps = profile(network, "--trace", tmp_path / "trace.json")["steps"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["args"]["nodes"] for event in slices] == [step["nodes"] for step in steps]
    assert [event["dur"] for event in slices] == pytest.approx(
        [1000 * step["ms"] for step in steps], abs=2e-3
    )
    assert max(event["args"]["live bytes"] for event in events if event["ph"] == "C") > 0


def test_nothing_is_overwritten_by_mistake(network, quench, tmp_path):
    for options, message in [
        (["-o", network], "would overwrite"),
        (["--trace", tmp_path / "absent/trace.json"], "no folder"),
        (["-o", tmp_path / "both", "--trace", tmp_path / "both"], "different names"),
    ]:
        assert message in quench("profile", network, *options, status=2).stderr


def test_a_tool_hears_of_builds_runs_and_steps(dense, quench, tmp_path, monkeypatch):
    wheel = importlib.metadata.distribution("nvidia-nvtx")
    header = next(file for file in wheel.files if file.match("nvtx3/nvToolsExt.h"))
    source, recorder = Path(__file__).with_name("nvtx_recorder.cpp"), tmp_path / "recorder.so"
    include = f"-I{header.locate().parents[1]}"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-shared", "-fPIC", include, source, "-o", recorder], check=True)

    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(recorder))
    np.save(tmp_path / "x.npy", dense.input(3))
    result = quench(
        "run", dense.path, f"--input=x={tmp_path}/x.npy", "-o", tmp_path, "--device=cpu"
    )
    stack, ranges = [], []
    for line in result.stdout.splitlines():
        if line.startswith("push "):
            stack.append(line.removeprefix("push "))
            ranges.append(tuple(stack))
        elif line == "pop":
            stack.pop()
    assert not stack
    assert ranges[0] == ("build",)
    assert ("run", "matmul: product, clip") in ranges


def test_steps_name_the_nodes_that_were_merged_into_them(write_model, profile):
    random = np.random.default_rng(0)
    model = write_model(
        """(float[64,32] x) => (float[64,32] y) {
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            turned = Transpose(k)
            scores = MatMul(q, turned)
            weights = Softmax(scores)
            mixed = MatMul(weights, v)
            a = Relu(mixed)
            b = Tanh(mixed)
            left = MatMul(a, wl)
            right = MatMul(b, wr)
            y = Add(left, right)
        }""",
        **{f"w{name}": random.standard_normal((32, 32), np.float32) for name in "qkvlr"},
    )

    steps = [set(step["nodes"]) for step in profile(model, "--device=cpu")["steps"]]

    for nodes in {"q", "k", "v"}, {"scores", "weights", "mixed"}, {"left", "right", "y"}:
        assert any(nodes <= step for step in steps), steps
