"""Profiles that name axes, and inputs by a pattern."""

import json
import re

import numpy as np
import pytest

import quenchrt

OPEN = 2**31 - 1


@pytest.fixture
def model(write_model):
    return write_model(
        """(float[batch,length] a1, float[batch,length] a2, float[batch,?] b)
        => (float[batch,?] y) {
            sum = Add(a1, a2)
            y = Concat<axis = 1>(sum, b)
        }"""
    )


def ranges(report):
    return [
        {name: list(zip(*ends.values(), strict=True)) for name, ends in profile.items()}
        for profile in report["profiles"]
    ]


def test_an_axis_gives_its_range_to_every_input_that_has_it(model):
    engine = quenchrt.build(model, shapes={"batch": (1, 4, 8), "b_1": 3}, device="cpu")
    a = [(1, 4, 8), (1, 128, OPEN)]
    assert ranges(engine.inspect()) == [{"a1": a, "a2": a, "b": [(1, 4, 8), (3, 3, 3)]}]
    x = np.ones((2, 3), np.float32)
    assert engine(x, x, x).tolist() == [[2, 2, 2, 1, 1, 1]] * 2


def test_a_name_comes_before_a_pattern_and_that_before_an_axis(model):
    shapes = {"a*": ((1, 2), (2, 5), (4, 9)), "a2": (2, 5), "batch": 2}
    (profile,) = ranges(quenchrt.build(model, shapes=shapes, device="cpu").inspect())
    assert profile["a1"] == [(1, 2, 4), (2, 5, 9)]
    assert profile["a2"] == [(2, 2, 2), (5, 5, 5)]
    assert profile["b"][0] == (2, 2, 2)


def test_the_command_takes_them_for_a_model_and_for_a_plan(model, quench, tmp_path):
    plan = tmp_path / "model.plan"
    quench("build", model, "-o", plan, "--shape", "batch=1..4..8", "--shape", "a*=1..4..8,6")
    report = json.loads(quench("inspect", plan, "--json", "--shape", "batch=2").stdout)
    assert [port["at"] for port in report["inputs"]] == [[2, 6], [2, 6], [2, 128]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c*": (1, 2)}, 'and the axes "b_1", "batch", "length"'),
        ({"batch": (1, 2)}, "one size or three"),
        ({"batch": (4, 2, 8)}, "0 <= min <= opt <= max"),
        ({"a*": (1, 2), "*1": (1, 2)}, '"a1" matches "a*" and another pattern'),
        ({"a*": (1, 2, 3)}, '"a1" has 2 axes'),
    ],
)
def test_refuses_what_does_not_fit(model, shapes, message):
    with pytest.raises(quenchrt.Error, match=re.escape(message)):
        quenchrt.build(model, shapes=shapes, device="cpu")
