import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from bench import chart
from bench.cases import engines_for, select
from bench.measure import relative_error
from bench.worker import Worker, WorkerError
from bench.workload import Range


def test_cases_are_selected_by_group_workload_or_pattern():
    assert len(select(["ten"])) == 10
    assert len(select(["modern"])) == 14
    assert [case.name for case in select(["bert-1", "reid", "*-step"])] == [
        "decoder-step",
        "reid-1",
        "reid-32",
        "bert-1",
    ]
    with pytest.raises(ValueError, match="no case matches 'ried'"):
        select(["ried"])


def test_both_reid_cases_are_profiles_of_one_engine():
    ((spec, _),) = engines_for(select(["reid"]), small=False, static=False)
    assert spec.profiles == [{"batch": Range(1, 1, 1)}, {"batch": Range(1, 32, 32)}]


def test_the_chart_gives_each_set_a_mean_of_its_own(tmp_path, monkeypatch, capsys):
    ratios = {"reid-1": 2, "reid-32": 8, "upscaler": 1, "llm-prefill": 4}
    rows = [*({"case": case, "ratio": r} for case, r in ratios.items()), {"case": "llm-step-1"}]
    path = tmp_path / "speed.json"
    path.write_text(json.dumps({"hardware": "A & B", "results": rows}))
    monkeypatch.setattr(sys, "argv", ["chart", str(path)])
    chart.main()
    ten, modern = (
        list(panel.itertext())
        for panel in ElementTree.fromstring(capsys.readouterr().out).findall("{*}g")
    )
    assert {"The ten cases: 4.00, the geometric mean of 2", "reid-32", "A & B"} <= set(ten)
    assert {"The modern set: 2.00, the geometric mean of 2", "upscaler"} <= set(modern)
    assert "llm-step-1" not in modern


def test_a_nan_in_any_output_is_an_infinite_error():
    ones = torch.ones(4)
    assert relative_error([ones, 1.5 * ones], [ones, ones]) == pytest.approx(0.5)
    assert relative_error([math.nan * ones, ones], [ones, ones]) == math.inf


def test_a_worker_keeps_its_state_through_an_exception(tmp_path):
    with Worker([7], tmp_path / "log", timeout=120) as worker:
        with pytest.raises(WorkerError, match="IndexError"):
            worker.call(list.pop, 5)
        assert worker.call(list.pop) == 7


def test_a_workers_death_is_reported(tmp_path):
    worker = Worker(3, tmp_path / "log", timeout=120)
    with worker, pytest.raises(WorkerError, match="status 3"):
        worker.call(os._exit)


def test_a_hung_worker_is_ended(tmp_path):
    worker = Worker(3600, tmp_path / "log", timeout=0.1)
    with worker, pytest.raises(WorkerError, match="no answer"):
        worker.call(time.sleep)


@pytest.mark.parametrize(
    ("arguments", "figures"),
    [
        (
            ["speed", "reid", "--no-peer", "--tensorrt", "quenchrt.tensorrt"],
            {"quench_ms", "kernels", "error", "build_s", "load_s", "tensorrt_ms", "tensorrt_error"},
        ),
        (["accuracy", "reid", "--precision", "fp16"], {"error", "pytorch_fp16_error"}),
        (["shapes", "decoder-step"], {"slowdown", "longest_call_ms"}),
        (["cpu", "minilm", "--rounds", "1"], {"quench_ms", "onnxruntime_ms", "onnxruntime_ratio"}),
        (["cpu", "--int8", "--rounds", "1"], {"float32_ratio", "onnxruntime_ratio"}),
    ],
)
def test_each_command_writes_its_figures(tmp_path, arguments, figures):
    command = [sys.executable, "-m", "bench", *arguments, "--small", "--work", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    rows = json.loads((tmp_path / f"{arguments[0]}.json").read_text())["results"]
    assert rows
    assert all(row[figure] > 0 for row in rows for figure in figures)
