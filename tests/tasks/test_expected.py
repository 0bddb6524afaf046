import math

import numpy as np
import pytest

from tensorset.ir import expr as ir
from tensorset.ir.compute import compute, placeholder, reduce_axis, sum_over
from tensorset.ir.expr import op
from tensorset.tasks.expected import Expected, expect
from tensorset.tasks.task import Task

NAN, INF = np.nan, np.inf


def elementwise(formula, values):
    x = placeholder("x", (len(values),))
    task = Task.of(compute("y", x.shape, lambda i: formula(x[i])))
    return expect(task, [np.float32(values)])[0]


def test_the_message_has_the_count_and_the_first_position():
    expected = Expected(np.ones((3, 50_000), np.float32), np.full((3, 50_000), 0.25, np.float32))
    actual = expected.values + np.float32(0.25)
    assert expected.mismatch(actual) is None
    actual[1, 40_000], actual[2, 49_999] = 1.5, NAN
    assert expected.mismatch(actual) == (
        "2 of 150,000 values are wrong; the first, at [1, 40000], "
        "is 1.5 and should be 1.0 within 0.25"
    )
    assert "not float32[3, 50000]" in expected.mismatch(actual.T)


@pytest.mark.parametrize(
    "values",
    [
        np.float32([0, INF]),
        np.int32([0, -1]),
        np.int32([-(2**31), 2**31 - 1, 0, -1]),
        np.int64([-(2**63), 2**63 - 1, 0, -1]),
        np.array([True, False]),
    ],
)
def test_poison_is_wrong_at_every_element(values):
    for tolerance in None, np.ones(values.shape, np.float32) / 2:
        expected, output = Expected(values, tolerance), np.empty_like(values)
        output.view(expected.poison.dtype).fill(expected.poison)
        assert expected.mismatch(output).startswith(f"{values.size} of {values.size} ")


def test_nan_and_infinity_must_be_where_they_are_certain():
    expected = elementwise(lambda x: op("log", x) + 0.1, [NAN, INF, -1, 0, 1])
    right = np.float32([NAN, INF, NAN, -INF, 0.1])
    assert expected.mismatch(right) is None
    assert expected.mismatch(np.roll(right, 1)).startswith("5 of 5")


def test_the_maximum_of_nan_may_be_anything():
    expected = elementwise(lambda x: op("max", x, 0), [NAN, 2])
    assert expected.mismatch(np.float32([0, 2])) is None
    assert expected.mismatch(np.float32([NAN, 2])) is None
    assert expected.mismatch(np.float32([NAN, 2.000001]))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: op("floor", x * 0.1),
        lambda x: ir.cast(x * 0.1, "int32"),
        lambda x: op("<", 1, x * 0.1),
        lambda x: op("select", op("<", x * 0.1, 1), 0, 1),
    ],
)
def test_only_a_value_at_a_threshold_may_go_either_way(formula):
    expected = elementwise(formula, [10, 15])
    for first in 0, 1:
        assert expected.mismatch(np.array([first, 1], expected.values.dtype)) is None
    assert expected.mismatch(np.array([1, 0], expected.values.dtype))


def test_erf_is_good_to_two_units_in_the_last_place():
    x = np.float32([*np.linspace(-5, 5, 20_001), 1e-20, -INF])
    exact = np.array([math.erf(value) for value in x])
    np.testing.assert_allclose(elementwise(lambda x: op("erf", x), x).values, exact, rtol=2**-22)


@pytest.mark.parametrize("draw", ["standard_normal", "random"])
def test_real_valued_sums_pass_in_any_order_but_not_with_a_term_missing(draw):
    a, b, k = placeholder("a", (8, 768)), placeholder("b", (9, 768)), reduce_axis("k", 768)
    task = Task.of(compute("c", (8, 9), lambda i, j: sum_over(k, a[i, k.index] * b[j, k.index])))
    random = np.random.default_rng(0)
    inputs = [getattr(random, draw)(tensor.shape, np.float32) for tensor in task.inputs]
    inputs[0][7, 5] = NAN
    (expected,) = expect(task, inputs)
    terms = inputs[0][:, None] * inputs[1]
    for ordered in terms, terms[..., ::-1], np.sort(terms), np.sort(terms)[..., ::-1]:
        assert expected.mismatch(ordered.cumsum(-1)[..., -1]) is None
    assert expected.mismatch(terms.sum(-1)) is None
    assert int(expected.mismatch(terms[..., 1:].sum(-1)).split()[0]) > 45
    assert expected.mismatch(np.nan_to_num(terms.sum(-1))).startswith("9 of 72")


def test_replacing_nan_does_not_loosen_the_check():
    def formula(x):
        return op("select", op("!=", op("exp", x), op("exp", x)), 0, op("exp", x))

    expected = elementwise(formula, [0, NAN])
    assert expected.mismatch(np.float32([1, 0])) is None
    assert expected.mismatch(np.float32([0.999, NAN])).startswith("2 of 2")
