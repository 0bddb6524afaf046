import math

import numpy as np
import pytest
from cpu_programs import by_steps, run

from tensorset.ir.compute import compute, placeholder
from tensorset.ir.expr import op
from tensorset.tasks.task import Task

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    -3.0,
    1e-40,
    np.inf,
    -np.inf,
    np.nan,
    88.7,
    89,
    -87,
    -104,
]
FUNCTIONS = {
    "exp": (np.exp, 90, 0),
    "log": (np.log, 1e38, 0),
    "tanh": (np.tanh, 20, 3e-7),
    "erf": (np.vectorize(math.erf), 6, 3e-7),
    "sin": (np.sin, 1e8, 3e-7),
    "cos": (np.cos, 1e8, 3e-7),
    "floor": (np.floor, 1e9, 0),
    "round": (np.rint, 1e3, 0),
}


def in_vectors(name, *arrays):
    size = len(arrays[0]) // 8 * 8
    inputs = [placeholder("x", (size,), array.dtype.name) for array in arrays]
    task = Task.of(compute("y", (size,), lambda i: op(name, *(x[i] for x in inputs))))
    steps = ["SP", len(arrays), 0, size, [8], 1], ["AN", len(arrays), 1, 2]
    return run(by_steps(task, *steps), [array[:size] for array in arrays])[0]


def assert_close(got, wanted, absolute=0.0):
    with np.errstate(all="ignore"):
        wanted = wanted[: len(got)].astype(np.float32)
    np.testing.assert_allclose(got, wanted, rtol=4 * 2.0**-23, atol=max(absolute, 2.0**-125))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_units_in_the_last_place(name):
    exact, largest, absolute = FUNCTIONS[name]
    sizes = np.concatenate([np.geomspace(1e-30, largest, 20_000), np.linspace(0, 6, 20_000)])
    x = np.concatenate([SPECIAL, sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        assert_close(in_vectors(name, x), exact(x.astype(np.float64)), absolute)


def test_pow():
    random = np.random.default_rng(0)
    pairs = np.array([(a, b) for a in SPECIAL for b in SPECIAL], np.float32).T
    x = np.concatenate([pairs[0], random.uniform(-3, 1e4, 20_000).astype(np.float32)])
    y = np.concatenate([pairs[1], random.uniform(-9, 9, 20_000).astype(np.float32)])
    with np.errstate(all="ignore"):
        assert_close(in_vectors("pow", x, y), np.power(x.astype(np.float64), y))


@pytest.mark.parametrize(("name", "exact"), [("//", np.floor_divide), ("%", np.mod)])
def test_integer_division_rounds_down_and_never_traps(name, exact):
    values = [-(2**31), -7, -4, -1, 0, 3, 4, 2**31 - 1]
    x, y = np.array([(a, b) for a in values for b in values], np.int32).T.copy()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(in_vectors(name, x, y), exact(x, y))
