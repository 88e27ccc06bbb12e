"""`quench serve`, as a process of its own and with real clients."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from onnx import parser
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import quenchrt
from quenchrt import _serve

PATIENCE = 240
X = np.float32([[1, 2], [3, 4], [5, 6]])


def save_plan(path, operator):
    graph = f"(float[n,2] x) => (float[n,2] y) {{ y = {operator}(x) }}"
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
    quenchrt.build(model.SerializeToString(), device="cpu").save(path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On the GPU, where there is one."""
    folder = tmp_path_factory.mktemp("plans")
    save_plan(folder / "log.plan", "Log")
    save_plan(folder / "second.plan", "Neg")
    # On a busy machine, processes are slow to start.
    patient = {
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_worker_register_timeout_seconds": str(PATIENCE),
    }
    # Not the settings that other tests make for Ray: the command must make its own.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | patient
    line = f"serve log.plan sign={folder}/second.plan --port 0 --model-control --max-batch-size 8"
    command = [sys.executable, "-m", "quenchrt._cli", *line.split(), "--parsers=2", "--replicas=1"]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith("Serving log, sign"))
            family = psutil.Process(process.pid).children(recursive=True)
            address = ready.split("http://")[1].strip()
            yield SimpleNamespace(address=address, folder=folder, family=family, pid=process.pid)
        finally:
            process.terminate()
            process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    alive = psutil.wait_procs(family, 10)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def connect(server):
    return triton.InferenceServerClient(server.address, network_timeout=PATIENCE)


def infer(server, model, x, binary=True):
    tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary)
    wanted = triton.InferRequestedOutput("y", binary)
    return connect(server).infer(model, [tensor], outputs=[wanted]).as_numpy("y")


def fetch(server, path, body=None, headers=None):
    request = urllib.request.Request(f"http://{server.address}{path}", body, headers or {})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def states(client):
    return {entry["name"]: entry["state"] for entry in client.get_model_repository_index()}


def test_every_port_is_on_loopback_and_nothing_reports_usage(server):
    sockets, programs = [], set()
    for process in psutil.Process(server.pid), *server.family:
        with suppress(psutil.NoSuchProcess):  # Ray ends idle workers.
            sockets += process.net_connections()
            programs |= {Path(word).name for word in process.cmdline()}
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 5
    hosts = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    assert "raylet" in programs and "dashboard.py" not in programs


def test_health_has_the_bodies_that_kserve_reads(server):
    assert json.load(fetch(server, "/v2/health/live")) == {"live": True}
    assert json.load(fetch(server, "/v2/health/ready")) == {"ready": True}
    assert json.load(fetch(server, "/v2/models/log/ready")) == {"name": "log", "ready": True}


def test_nan_and_infinity_reach_tritons_client_in_json(server):
    y = infer(server, "log", np.float32([[0, -1], [np.inf, 1]]), binary=False)
    np.testing.assert_array_equal(y, np.float32([[-np.inf, np.nan], [np.inf, 0]]), strict=True)


@pytest.mark.clients
def test_answers_kserves_client(server, monkeypatch):
    import kserve

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = f"http://{server.address}"

    async def session():
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(url) and await client.is_server_ready(url)
            assert await client.is_model_ready(url, "log")
            assert not await client.is_model_ready(url, "other")
            for binary in True, False:
                x = kserve.InferInput("x", [2, 2], "FP32")
                x.set_data_from_numpy(np.float32([[0, -1], [1, 1]]), binary)
                request = kserve.InferRequest("log", [x], parameters={"binary_data_output": binary})
                (y,) = (await client.infer(url, request, "log")).outputs
                np.testing.assert_array_equal(y.as_numpy(), [[-np.inf, np.nan], [0, 0]])

    asyncio.run(session())


def test_a_request_may_be_only_a_tensors_bytes(server):
    header = "Inference-Header-Content-Length"
    response = fetch(server, "/v2/models/log/infer", X.tobytes(), {header: "0"})
    length = int(response.headers[header])
    result = triton.InferResult.from_response_body(response.read(), header_length=length)
    np.testing.assert_allclose(result.as_numpy("y"), np.log(X), 1e-6, strict=True)


def test_statistics_and_metrics_count_the_requests_of_all_parsers(server):
    def counts():
        (entry,) = connect(server).get_inference_statistics("sign", "1")["model_stats"]
        phases = entry["inference_stats"]
        runs = [(b["batch_size"], b["compute_infer"]["count"]) for b in entry["batch_stats"]]
        assert sum(count for _, count in runs) == entry["execution_count"]
        assert sum(size * count for size, count in runs) == entry["inference_count"]
        assert phases["success"]["ns"] >= phases["compute_infer"]["ns"] + phases["queue"]["ns"]
        return np.array(
            [phases["success"]["count"], phases["fail"]["count"], entry["inference_count"]]
        )

    before = counts()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: infer(server, "sign", X), range(24)))
    with pytest.raises(InferenceServerException):
        infer(server, "sign", X.T.copy())
    successes, failures, rows = after = counts()
    assert (after - before).tolist() == [24, 1, 24 * len(X)]
    everything = connect(server).get_inference_statistics()["model_stats"]
    assert [entry["name"] for entry in everything] == ["log", "sign"]

    text = fetch(server, "/metrics").read().decode()
    assert f'nv_inference_count{{model="sign",version="1"}} {rows}\n' in text
    samples = {
        (sample.name.removesuffix("_total"), sample.labels.get("le")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels["model"] == "sign"
    }
    assert samples["nv_inference_request_success", None] == successes
    assert samples["nv_inference_request_failure", None] == failures
    assert samples["quench_request_duration_seconds_bucket", "+Inf"] == successes
    assert samples["quench_requests_in_flight", None] == 0


def test_a_model_is_unloaded_and_loaded_anew_from_its_file(server):
    client, plan = connect(server), server.folder / "second.plan"
    np.testing.assert_array_equal(infer(server, "sign", X), -X)
    client.unload_model("sign")
    assert states(client) == {"log": "READY", "sign": "UNAVAILABLE"}
    assert len(json.load(fetch(server, "/v2/repository/index", b'{"ready": true}'))) == 1
    assert (client.is_server_ready(), client.is_model_ready("sign")) == (True, False)
    with pytest.raises(InferenceServerException, match="unloaded"):
        infer(server, "sign", X)

    save_plan(plan, "Abs")
    client.load_model("sign")
    assert states(client) == {"log": "READY", "sign": "READY"}
    plan.write_bytes(plan.read_bytes()[:-1])
    with pytest.raises(InferenceServerException, match="cut short"):
        client.load_model("sign")
    with pytest.raises(InferenceServerException, match="only from its own plan"):
        client.load_model("sign", config="{}")
    np.testing.assert_array_equal(infer(server, "sign", X), X)


def test_a_client_that_leaves_takes_no_others_answer_with_it(server):
    host, port = server.address.split(":")
    head = "POST /v2/models/log/infer HTTP/1.1\r\nHost: x\r\nInference-Header-Content-Length: 0\r\n"
    request = f"{head}Content-Length: {X.nbytes}\r\n\r\n".encode() + X.tobytes()

    def leave_and_ask(turn):
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(request[:-1] if turn % 2 else request)
        np.testing.assert_allclose(infer(server, "log", X + turn), np.log(X + turn), 1e-6)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(leave_and_ask, range(12)))


def test_mistakes_are_refused_before_ray_starts(dense, quench, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_plan("a.plan", "Neg")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for line, message in [
            ("absent.plan", 'no file "absent.plan"'),
            (dense.path.name, "quench build"),
            ("a.plan ./a.plan", "NAME=PLAN"),
            ("a+b=a.plan", "NAME=PLAN"),
            ("a.plan --device cuda:1", "CUDA_VISIBLE_DEVICES"),
            (f"a.plan --port {taken.getsockname()[1]}", "already in use"),
        ]:
            assert _serve.main(line.split()) == 2
            assert message in capsys.readouterr().err
    assert "--replicas" in quench("serve", "a.plan", "--replicas=0", status=2).stderr
    assert "serve" in quench("--help").stdout
