"""Each simplification is checked by evaluating it at every point."""

import itertools
import random

import pytest

from tensorset.ir.index import Var, constant, flatten, larger, smaller, unflatten, union


def value(index, point):
    result = index.rebuild(lambda var: constant(point[var]))
    assert not result.terms
    return result.const


def random_index(rng, variables, depth):
    """An index, and a Python function that computes it without any simplifying."""
    if depth == 0:
        var = rng.choice(variables)
        return var.index, lambda point: point[var]
    (a, f), (b, g) = (random_index(rng, variables, rng.randrange(depth)) for _ in "ab")
    n, c = rng.choice([2, 3, 4, 6, 8, 12]), rng.randint(-5, 5)
    return rng.choice(
        [
            (a * n + b, lambda p: f(p) * n + g(p)),
            (a - b + c, lambda p: f(p) - g(p) + c),
            ((a * c + b) // n, lambda p: (f(p) * c + g(p)) // n),
            (a // n, lambda p: f(p) // n),
            (a % n, lambda p: f(p) % n),
            ((a * 4 + b + c) % n, lambda p: (f(p) * 4 + g(p) + c) % n),
            ((a // n * n * c + a % n * c).joined(), lambda p: f(p) * c),
            (smaller(a, b + c), lambda p: min(f(p), g(p) + c)),
            (larger(a, c), lambda p: max(f(p), c)),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_simplified_indices_keep_their_values_bounds_and_spans(seed):
    rng = random.Random(seed)
    for _ in range(60):
        i, j, k = variables = [Var(name, rng.choice([1, 2, 3, 4, 7, 12])) for name in "ijk"]
        index, plain = random_index(rng, variables, 4)
        span = index.span({j, k})
        for values in itertools.product(*(range(var.extent) for var in variables)):
            point = dict(zip(variables, values))
            assert value(index.joined(), point) == value(index, point) == plain(point)
            assert index.lo <= plain(point) <= index.hi
            low, high = (value(end, {i: point[i]}) for end in (span.low, span.high))
            assert low <= plain(point) <= high <= low + span.width


def test_fused_loops_give_a_plain_address():
    fused = Var("f", 60).index
    assert flatten(unflatten(fused, (3, 4, 5)), (3, 4, 5)) == fused
    assert flatten(unflatten(fused, (3, 4, 5))[1:], (4, 5)) == fused % 20


def test_span_of_a_split_fused_loop_is_tight_only_within_a_row():
    outer, four, five = Var("o", 6), Var("a", 4), Var("b", 5)
    assert ((outer.index * 4 + four.index) % 8).span({four}).width == 3
    assert ((outer.index * 5 + five.index) % 8).span({five}).width == 7


def test_union_of_shifted_reads():
    i, j = Var("i", 9), Var("j", 3)
    both = union((i.index + j.index).span({j}), (i.index - 2).span({j}))
    assert both == (i.index - 2, i.index + 2, 4)
    assert union(i.index.span(()), (i.index * 2).span(())) is None
