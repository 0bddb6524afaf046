"""Sketches, loops, launches and rejections, against what TVM 0.19 gave for the same tasks."""

import re

import pytest
from ansor_space import can_be_drawn, read_workload

from tensorset.schedule.bounds import infer_bounds
from tensorset.schedule.kernels import check_program, launches
from tensorset.schedule.sketches import sketches
from tensorset.schedule.state import ScheduleError
from tensorset.schedule.steps import replay

NAMES = (
    *("avgpool", "batch_matmul", "conv", "conv1x1_add", "conv2d_transpose", "conv3d"),
    *("dense", "depthwise", "maxpool", "norm", "softmax", "winograd"),
)
PRINTED_LOOP = re.compile(
    r"^ *(?:for|parallel|vectorize|unroll|vthread|\w+Idx\.\w) .*,(.*)\)$", re.M
)


@pytest.fixture(params=[f"{kind}/{name}" for kind in ("llvm", "cuda") for name in NAMES])
def workload(request, shared):
    return read_workload(shared / "ansor" / request.param)


def test_number_of_sketches(workload):
    assert len(sketches(workload.task, workload.hardware)) == workload.summary["num_sketches"]


def test_loop_extents(workload):
    for program in workload.programs:
        nests = infer_bounds(replay(workload.task, program["steps"]))
        ours = [v.extent for nest in nests.values() for v in nest.variables if v.extent > 1]
        assert sorted(map(str, ours)) == sorted(PRINTED_LOOP.findall(program["state"]))


def test_launches_and_rejections(workload):
    for program in workload.programs:
        nests = infer_bounds(replay(workload.task, program["steps"]))
        if program.get("kernels"):
            theirs = program["kernels"]
            expected = [(tuple(k["grid"]), tuple(k["block"]), k["shared_bytes"]) for k in theirs]
            assert launches(nests) == expected
        if program["valid"]:
            check_program(nests, workload.hardware)
        else:
            with pytest.raises(ScheduleError, match="the limit is"):
                check_program(nests, workload.hardware)


def test_the_sampler_writes_tvms_very_steps(workload):
    options = sketches(workload.task, workload.hardware)
    for program in workload.programs:
        assert can_be_drawn(program["steps"], options, workload.hardware) == program["valid"]
