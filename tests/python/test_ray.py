"""`quenchrt.ray`, on a real local Ray and with Triton's own client."""

import asyncio
import gzip
import itertools
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

# Ray reads these when it is imported. This one keeps all its own ports on loopback.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# On a busy machine, processes are slow to start.
os.environ["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"
os.environ["RAY_worker_register_timeout_seconds"] = "240"  # noqa: SIM112

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import pytest
import ray
import tritonclient.http as triton
from onnx import numpy_helper, parser
from ray import serve
from tritonclient.utils import InferenceServerException

import quenchrt
from quenchrt.ray import _protocol, deployment, open_inference, predictor
from quenchrt.ray._batching import Answer, Batcher, check_batchable, run_group, send_group
from quenchrt.ray._loopback import start_local_ray
from quenchrt.ray._server import place

WEIGHTS = np.random.default_rng(0).standard_normal((32, 16), np.float32)
LIMIT = 1 << 16
PATIENCE = 240


def build(graph, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, n) for n, w in weights.items())
    return quenchrt.build(model.SerializeToString(), device="cpu")


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 32), np.float32)


def check(x, y):
    np.testing.assert_allclose(y, x @ WEIGHTS, rtol=1e-4, atol=1e-4, strict=True)


@pytest.fixture(scope="module")
def engine():
    graph = """(float[n,32] x) => (float[n,16] y, int64[n] best) {
        y = MatMul(x, w)
        best = ArgMax<axis = 1, keepdims = 0>(y)
    }"""
    return build(graph, w=WEIGHTS)


@pytest.fixture(scope="module")
def cluster():
    # The GPU is for the null driver.
    start_local_ray(num_cpus=3, num_gpus=1, object_store_memory=100 << 20)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def address(cluster, engine, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    plan = tmp_path_factory.mktemp("plan") / "dense.plan"
    engine.save(plan)
    model = deployment(plan, replicas=2, gpus=0, max_batch_size=16, batch_wait=0.02)
    plan.unlink()  # As on another node.
    serve.start(http_options={"port": port})
    quiet = {"enable_access_log": False}
    application = open_inference({"dense": model}, max_request_bytes=LIMIT, timeout=PATIENCE)
    serve.run(application, logging_config=quiet)
    yield f"127.0.0.1:{port}"
    serve.shutdown()


def connect(address):
    return triton.InferenceServerClient(address, network_timeout=PATIENCE)


def infer(client, x, binary=True, model="dense", **options):
    tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary)
    return client.infer(model, [tensor], **options)


def post(address, body, headers):
    request = urllib.request.Request(f"http://{address}/v2/models/dense/infer", body, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        direct.open(request)
    return refusal.value.code, json.load(refusal.value)["error"]


def replica_names():
    actors = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in actors if "#Quench#" in actor["name"]}


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


# Without Ray


def test_ray_must_be_running(engine, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(quenchrt.Error, match=r"Call ray\.init"):
        deployment(engine)


def batcher_for(engine, most_rows):
    return Batcher(lambda group: asyncio.to_thread(run_group, engine, group, True), most_rows, 2)


def run_batch(engine, requests, most_rows, wait=0.01):
    async def ask_at_once():
        batcher = batcher_for(engine, most_rows)
        answers = [batcher.answer(feeds, wait) for feeds in requests]
        return await asyncio.wait_for(asyncio.gather(*answers, return_exceptions=True), PATIENCE)

    return asyncio.run(ask_at_once())


def test_a_full_batch_does_not_wait(engine):
    inputs = [rows(count, seed) for seed, count in enumerate([4, 4, 8, 5, 20, 3, 3, 2])]
    results = run_batch(engine, [{"x": x} for x in inputs], most_rows=8, wait=10 * PATIENCE)
    assert [result.run_rows for result in results] == [8, 8, 8, 5, 20, 8, 8, 8]
    for x, result in zip(inputs, results, strict=True):
        check(x, result.outputs["y"])


def test_a_request_that_is_given_up_does_not_run(engine):
    async def give_one_up():
        batcher = batcher_for(engine, 8)
        dropped, kept = (asyncio.create_task(batcher.answer({"x": rows(n)}, 0.01)) for n in (1, 2))
        await asyncio.sleep(0)
        dropped.cancel()
        return await kept

    assert asyncio.run(give_one_up()).run_rows == 2


def test_a_bad_request_fails_alone_and_batches_keep_to_their_size(engine):
    inputs = [rows(2), rows(1)[:, :5], rows(3, 1), rows(4, 2), rows(9, 3), np.float32(1)]
    results = run_batch(engine, [{"x": x} for x in inputs], most_rows=8)
    for i, others in {0: 1, 2: 1, 3: 0, 4: 0}.items():
        check(inputs[i], results[i].outputs["y"])
        assert results[i].batched_with == others
    assert [isinstance(results[i], quenchrt.Error) for i in (1, 5)] == [True, True]


def test_requests_travel_joined_and_still_fail_alone():
    engine = build(
        """(int64[n] x) => (float[n] y) {
            table = Constant<value_floats = [10.0, 11.0, 12.0]>()  y = Gather(table, x) }"""
    )
    sent = []

    async def ask(*groups):
        replica = batcher_for(engine, 8)

        def send(requests):
            sent.append(len(requests))
            return replica.answer_each(pickle.loads(pickle.dumps(requests)), 0.01)

        feeds = [[{"x": np.int64(x)} for x in group] for group in groups]
        return [*itertools.chain(*await asyncio.gather(*(send_group(send, g) for g in feeds)))]

    answers = asyncio.run(ask([[0], [1, 2]], [[2], [1]]))
    assert sent == [1, 1]
    assert [a.outputs["y"].tolist() for a in answers] == [[10], [11, 12], [12], [11]]
    assert {(a.batched_with, a.run_rows) for a in answers} == {(3, 5)}
    assert [a.is_first for a in answers] == [True, False, False, False]

    good, bad = asyncio.run(ask([[0], [7]]))
    assert good.outputs["y"].tolist() == [10] and isinstance(bad, quenchrt.Error)


def test_a_batch_grows_while_the_model_is_busy(monkeypatch):
    monkeypatch.setattr("quenchrt.ray._batching._BUSY_WAIT", PATIENCE)
    sizes = []

    async def trickle():
        is_done = asyncio.Event()

        async def run(group):
            sizes.append(len(group))
            await is_done.wait()
            return [Answer(feeds, 0) for feeds in group]

        batcher, answers = Batcher(run, 3, busy_at=1), []
        for _ in range(6):
            answers.append(asyncio.create_task(batcher.answer({"x": rows(1)}, 0)))
            await asyncio.sleep(0.001)
        is_done.set()
        await asyncio.gather(*answers)

    asyncio.run(trickle())
    assert sizes == [1, 3, 2]


def test_rows_that_cannot_be_handed_back_are_never_mixed():
    doubling = build("(float[n] x) => (float[m] y) { y = Concat<axis = 0>(x, x) }")
    results = run_batch(doubling, [{"x": np.float32([1])}, {"x": np.float32([2])}], most_rows=8)
    assert [result.outputs["y"].tolist() for result in results] == [[1, 1], [2, 2]]
    with pytest.raises(quenchrt.Error, match='"y" has no dynamic first axis'):
        check_batchable(build("(float[n] x) => (float[1] y) { y = ReduceSum(x) }"))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8", "f2", "f4", "f8"])
def test_tensors_go_both_ways_as_tritons_client_spells_them(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    for binary in True, False:
        tensor = triton.InferInput("x", x.shape, triton.np_to_triton_dtype(x.dtype))
        wanted = [triton.InferRequestedOutput("x", binary)]
        body, length = triton.InferenceServerClient.generate_request_body(
            [tensor.set_data_from_numpy(x, binary)], wanted
        )
        request = _protocol.decode(body, length and str(length))
        header, tensors = _protocol.encode("echo", request, Answer(request.feeds, 0))
        assert len(tensors) == binary
        result = triton.InferResult.from_response_body(
            b"".join([header, *tensors]), header_length=len(header)
        )
        np.testing.assert_array_equal(result.as_numpy("x"), x, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": 1}, '"name" must be text'),
        ({"datatype": "BYTES"}, "is not one of"),
        ({"shape": [-1]}, "list of at most 32 sizes"),
        ({"shape": [3]}, "cannot reshape"),
        ({"data": [1, 2.5]}, "only values of int8"),
        ({"data": [1, [2]]}, "only values of int8"),
        ({"data": [1, 300]}, "int8 cannot hold"),
        ({"parameters": {"binary_data_size": 3}}, "takes 2 bytes"),
        ({"parameters": {"binary_data_size": 2}}, "only 0 bytes are left"),
        ({"parameters": {"shared_memory_region": "a"}}, "not supported"),
    ],
)
def test_a_malformed_tensor_is_explained(change, message):
    tensor = {"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2], **change}
    with pytest.raises(quenchrt.Error, match=message):
        _protocol.decode(json.dumps({"inputs": [tensor]}).encode(), None)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_nan_and_infinity_go_both_ways_in_strict_json(dtype):
    x = np.array([np.nan, np.inf, -np.inf, 1.5], dtype)
    header, _ = _protocol.encode(
        "echo", _protocol.Inference(None, {}, {}, False), Answer({"x": x}, 0)
    )
    outputs = json.loads(header, parse_constant=pytest.fail)["outputs"]
    again = _protocol.decode(json.dumps({"inputs": outputs}).encode(), None)
    np.testing.assert_array_equal(again.feeds["x"].astype("f8"), x.astype("f8"))


def test_a_raw_requests_size_gives_its_shape():
    def decode(size, *shapes):
        inputs = [quenchrt.TensorInfo("x", np.dtype("i2"), shape) for shape in shapes]
        return _protocol.decode_raw(bytes(size), inputs).feeds["x"].shape

    assert [decode(24, (3, "n", 2)), decode(0, ("n",)), decode(2, ())] == [(3, 2, 2), (0,), ()]
    for arguments, message in [
        ((10, ("n", 2)), "a multiple of 4"),
        ((8, (2,)), "takes 4"),
        ((8, ("n", "m")), "at most one dynamic axis"),
        ((8, (2,), (2,)), "one input"),
    ]:
        with pytest.raises(quenchrt.Error, match=message):
            decode(*arguments)


@pytest.mark.parametrize(
    ("nodes", "models", "replicas", "device", "expected"),
    [
        ([{"CPU": 8}], 3, None, "auto", (1, 2, 0)),
        ([{"CPU": 2}], 3, None, "auto", (1, 0.5, 0)),
        ([{"CPU": 8, "GPU": 1}], 3, None, "auto", (1, 2, 0.3333)),
        ([{"CPU": 8, "GPU": 4}], 1, None, "cpu", (1, 8, 0)),
        ([{"CPU": 8, "GPU": 4}], 1, 2, "cuda", (2, 4, 1)),
        ([{"CPU": 1}, {"CPU": 8, "GPU": 2}, {"CPU": 4, "GPU": 2}], 2, None, "auto", (4, 1, 0.5)),
    ],
)
def test_the_command_shares_out_what_the_nodes_have(nodes, models, replicas, device, expected):
    placed = place(nodes, models, replicas, device)
    assert (placed["replicas"], placed["cpus"], placed["gpus"]) == expected


# Ray Serve


def test_the_server_describes_itself(address):
    client = connect(address)
    assert client.is_server_live() and client.is_server_ready()
    assert (client.is_model_ready("dense", "1"), client.is_model_ready("other")) == (True, False)
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    inputs = client.get_model_metadata("dense")["inputs"]
    assert inputs == [{"name": "x", "datatype": "FP32", "shape": [-1, 32]}]
    assert client.get_model_config("dense")["output"][1]["data_type"] == "TYPE_INT64"


def test_it_listens_only_on_loopback(address):
    port = f"{int(address.split(':')[1]):04X}"
    listening = set()
    for table in filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"]):
        with open(table) as lines:
            listening |= {fields[1] for fields in map(str.split, lines) if fields[3] == "0A"}
    assert {local for local in listening if local.endswith(port)} == {f"0100007F:{port}"}


@pytest.mark.parametrize(("binary", "compression"), [(True, None), (False, None), (True, "gzip")])
def test_answers_tritons_client(address, binary, compression):
    x = rows(3)
    wanted = [triton.InferRequestedOutput("y", binary)]
    options = {"outputs": wanted, "request_id": "7", "request_compression_algorithm": compression}
    result = infer(connect(address), x, binary, **options)
    check(x, result.as_numpy("y"))
    assert (result.get_response()["id"], result.as_numpy("best")) == ("7", None)


def test_a_handle_takes_feeds(address):
    handle = serve.get_deployment_handle("Quench", "default")
    check(rows(2), handle.remote({"x": rows(2)}).result()["y"])


def test_refusals_are_clear(address):
    client = connect(address)
    for x, options, status, message in [
        (rows(2)[:, :5], {}, "400", r"the model takes \[n,32\]"),
        (rows(2), {"model": "other"}, "404", "only dense"),
        (rows(2), {"outputs": [triton.InferRequestedOutput("z")]}, "400", 'no output "z"'),
        (rows(600), {}, "413", "max_request_bytes"),
    ]:
        with pytest.raises(InferenceServerException, match=message) as refusal:
            infer(connect(address), x, **options)
        assert refusal.value.status() == status

    assert post(address, b"{", {})[0] == 400
    assert post(address, b"{}", {"Inference-Header-Content-Length": "9"})[0] == 400
    assert post(address, gzip.compress(bytes(LIMIT + 1)), {"Content-Encoding": "gzip"})[0] == 413
    assert post(address, iter([bytes(LIMIT + 1)]), {})[0] == 413  # In chunks, of no stated length.
    check(rows(1), infer(client, rows(1)).as_numpy("y"))


def test_clients_may_list_the_models_but_not_unload_them(address):
    client = connect(address)
    assert [entry["state"] for entry in client.get_model_repository_index()] == ["READY"]
    with pytest.raises(InferenceServerException, match="model_control"):
        client.unload_model("dense")
    assert client.is_model_ready("dense")


def test_requests_are_batched_and_outlive_a_replica(address):
    answers, stop = [], threading.Event()

    def keep_asking(seed):
        client = connect(address)
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            x = rows(1 + turn % 3, (seed, turn))
            try:
                result = infer(client, x)
            except InferenceServerException as error:
                assert (error.status(), "Try again" in error.message()) == ("503", True), error
            else:
                check(x, result.as_numpy("y"))
                answers.append(result.get_response()["parameters"]["batched_with"])

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(keep_asking, seed) for seed in range(8)]

        def wait_under_load(condition):
            wait_until(lambda: condition() or any(caller.done() for caller in callers))

        try:
            wait_under_load(lambda: len(answers) > 20 and any(answers))
            victim, _ = replica_names()
            ray.kill(ray.get_actor(victim, "serve"))
            wait_under_load(lambda: len(replica_names() - {victim}) == 2)
            so_far = len(answers)
            wait_under_load(lambda: len(answers) > so_far + 20)
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def test_a_worker_uses_a_plans_code_only_if_it_is_trusted(
    cluster, null_driver, write_model, tmp_path
):
    model, plan = write_model("(float[64] x) => (float[64] y) { y = Tanh(x) }"), tmp_path / "plan"
    command = [sys.executable, "-m", "quenchrt._cli", "build", model, "-o", plan, "--effort=0"]
    subprocess.run(command, env=null_driver, check=True)

    @ray.remote(
        num_cpus=0,
        num_gpus=1,
        max_calls=0,
        runtime_env={"env_vars": {"LD_LIBRARY_PATH": null_driver["LD_LIBRARY_PATH"]}},
    )
    def compiles(stage, variable, cache):
        os.environ.update(QUENCH_CACHE=str(cache), QUENCH_TRUST_CODE=variable)
        stage()
        return any(cache.glob("*"))

    cases = [(None, "", True), (True, "1", True), (False, "", False), (None, "1", False)]
    for number, (ignore_code, variable, expected) in enumerate(cases):
        stage = predictor(plan, ignore_code=ignore_code)
        assert ray.get(compiles.remote(stage, variable, tmp_path / str(number))) == expected


# Ray Data


def test_map_batches_replaces_inputs_by_outputs(cluster, engine):
    x = rows(10)
    dataset = ray.data.from_items([{"x": row, "id": i} for i, row in enumerate(x)])
    pool = ray.data.ActorPoolStrategy(size=1)
    results = dataset.map_batches(predictor(engine), batch_size=4, num_cpus=0.5, compute=pool)
    batch = results.take_batch(10)
    assert list(batch) == ["id", "y", "best"]
    check(x[batch["id"]], batch["y"])
