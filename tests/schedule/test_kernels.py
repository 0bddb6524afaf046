from dataclasses import replace

import pytest
from small_tasks import double, matmul_relu, padded_conv, row_sums

from tensorset.schedule.bounds import infer_bounds
from tensorset.schedule.hardware import Hardware
from tensorset.schedule.kernels import Launch, check_program, launches
from tensorset.schedule.state import ScheduleError
from tensorset.schedule.steps import parse_steps, replay

CUDA = Hardware.cuda()
VECTORIZE, PARALLEL, VTHREAD, BLOCK_X, THREAD_X, BLOCK_Y, THREAD_Z = 2, 3, 4, 5, 6, 7, 10


def nests_of(task, records):
    return infer_bounds(replay(task, parse_steps(records)))


def bind(stage, *kinds):
    return [["AN", stage, loop, kind] for loop, kind in enumerate(kinds) if kind]


def test_one_launch_for_each_root_stage_in_order():
    nests = nests_of(
        matmul_relu(8, 12, 16), bind(2, BLOCK_X, THREAD_X) + bind(3, THREAD_Z, BLOCK_Y)
    )
    assert launches(nests) == [Launch((8, 1, 1), (12, 1, 1), 0), Launch((1, 12, 1), (1, 1, 8), 0)]


def test_a_stage_attached_to_a_block_is_shared():
    records = [["CA", 2, 3, 0], *bind(2, 0, THREAD_X), *bind(3, BLOCK_X, THREAD_X)]
    assert launches(nests_of(matmul_relu(8, 12, 16), records)) == [
        Launch((8, 1, 1), (12, 1, 1), 48)
    ]


ROW = [["CA", 2, 3, 0], *bind(3, BLOCK_X, THREAD_X)]
ELEMENT = [["CA", 2, 3, 1], *bind(3, BLOCK_X, THREAD_X)]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (bind(3, BLOCK_X), "c has no loop bound"),
        (bind(2, VTHREAD) + bind(3, BLOCK_X), "c has no loop bound"),
        (bind(2, BLOCK_X, PARALLEL) + bind(3, BLOCK_X), "parallel"),
        (bind(2, THREAD_X, THREAD_X) + bind(3, BLOCK_X), "two loops"),
        (ROW + bind(2, 0, 0, THREAD_X), "needs 16 threads"),
        (ROW + bind(2, 0, BLOCK_Y), "inside one block"),
        ([["CA", 2, 3, 0], *bind(3, 0, THREAD_X)], "inside one block"),
        (ROW, "several threads would add"),
        (ELEMENT + bind(2, 0, THREAD_X), "local to a thread"),
        (ELEMENT + bind(2, 0, 0, THREAD_X), "those same threads"),
        (bind(2, BLOCK_X, VTHREAD, THREAD_X) + bind(3, BLOCK_X), "inside virtual"),
    ],
)
def test_ill_formed_kernels(records, message):
    with pytest.raises(ScheduleError, match=message):
        launches(nests_of(matmul_relu(8, 12, 16), records))


@pytest.mark.parametrize(
    ("make", "records", "most", "message"),
    [
        (double, bind(1, THREAD_X), 1024, "threads in a block"),
        (double, bind(1, THREAD_Z), 64, "threads along z"),
        (double, bind(1, BLOCK_Y), 65535, "blocks along y"),
        (lambda n: double(2, n), bind(1, BLOCK_X, VTHREAD), 15, "virtual threads"),
        (lambda n: double(2, n), bind(1, BLOCK_X, VECTORIZE), 4, "bytes in a vector"),
        (lambda n: matmul_relu(2, n, 2), [["CA", 2, 3, 0], *bind(3, BLOCK_X)], 12288, "shared"),
        (lambda n: matmul_relu(2, n, 2), [["CA", 2, 3, 0], *bind(3, THREAD_X)], 131072, "local"),
    ],
)
def test_limits(make, records, most, message):
    check_program(nests_of(make(most), records), CUDA)
    with pytest.raises(ScheduleError, match=message):
        check_program(nests_of(make(most + 1), records), CUDA)


def test_a_long_vector_passes_if_a_branch_makes_it_serial():
    task, conv = padded_conv(30, 8, 2), bind(3, BLOCK_X)
    across_padding = [["RE", 1, [1, 0]], *bind(1, BLOCK_X, VECTORIZE)]
    check_program(nests_of(task, across_padding + conv), CUDA)
    with pytest.raises(ScheduleError, match="bytes in a vector"):
        check_program(nests_of(task, bind(1, BLOCK_X, VECTORIZE) + conv), CUDA)


def test_only_a_single_warp_reduces_without_scratch():
    hardware, records = replace(CUDA, max_shared=127), bind(1, BLOCK_X, THREAD_X)
    for threads in (31, 32):
        check_program(nests_of(row_sums(4, threads), records), hardware)
    with pytest.raises(ScheduleError, match="132 bytes of shared"):
        check_program(nests_of(row_sums(4, 33), records), hardware)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (bind(3, VTHREAD), "use a cuda target"),
        (bind(3, PARALLEL, PARALLEL), "more than one parallel"),
        ([["CA", 2, 3, 0], *bind(3, PARALLEL), *bind(2, 0, PARALLEL)], "more than one parallel"),
    ],
)
def test_what_a_cpu_cannot_run(records, message):
    with pytest.raises(ScheduleError, match=message):
        check_program(nests_of(matmul_relu(8, 12, 16), records), Hardware.cpu(2))
