from collections import Counter
from itertools import product
from math import prod
from random import Random

import pytest

from tensorset.schedule.choices import Choices
from tensorset.schedule.tiles import ThreadLimits, divisors, draw_lengths, draw_thread_tiles


def all_lengths(extent, count):
    factors = [n for n in range(1, extent + 1) if extent % n == 0]
    tuples = product(factors, repeat=count)
    return [lengths for lengths in tuples if extent % prod(lengths) == 0 and lengths[-1] <= 64]


def until_exhausted(draw):
    choices, drawn = Choices(Random(0)), []
    while not choices.exhausted:
        drawn.append(draw(choices))
        choices.finish()
    return sorted(drawn)


def assert_uniform(draw, expected):
    random, each = Random(0), 100
    counts = Counter(draw(Choices(random)) for _ in range(each * len(expected)))
    chi_square = sum((counts[option] - each) ** 2 / each for option in expected)
    assert chi_square < len(expected) + 4 * (2 * len(expected)) ** 0.5


def test_divisors():
    for number in range(1, 300):
        assert divisors(number) == tuple(n for n in range(1, number + 1) if number % n == 0)


@pytest.mark.parametrize(("extent", "count"), [(1, 3), (67, 1), (67, 3), (384, 2), (12, 3)])
def test_lengths_are_uniform_over_all_that_divide(extent, count):
    def draw(choices):
        return draw_lengths(choices, extent, count)

    assert until_exhausted(draw) == all_lengths(extent, count)
    assert_uniform(draw, all_lengths(extent, count))


def test_thread_tiles_are_uniform_over_all_within_the_limits():
    def draw(choices):
        return tuple(draw_thread_tiles(choices, (4, 6), ThreadLimits(2, 3, 8)))

    pairs = product(all_lengths(4, 4), all_lengths(6, 4))
    expected = [(a, b) for a, b in pairs if a[0] * b[0] <= 2 and 3 <= a[1] * b[1] <= 8]
    assert until_exhausted(draw) == expected
    assert_uniform(draw, expected)


def test_no_thread_tile_fits_a_large_prime():
    assert draw_thread_tiles(Choices(Random(0)), (2003,), ThreadLimits(8, 32, 1024)) is None
