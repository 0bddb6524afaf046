"""TVM's reference workloads, and a way to ask whether a program is in our search space."""

import gzip
import json
from functools import cache
from random import Random
from typing import NamedTuple

from tensorset.ansor.task_files import read_task_file
from tensorset.schedule.choices import Choices
from tensorset.schedule.cpu_programs import draw_cpu_program
from tensorset.schedule.gpu_programs import draw_gpu_program
from tensorset.schedule.hardware import Hardware
from tensorset.schedule.sketches import Sketch
from tensorset.schedule.state import ScheduleError
from tensorset.schedule.steps import Split, Step, parse_steps
from tensorset.tasks.task import Task


class Workload(NamedTuple):
    task: Task
    hardware: Hardware
    summary: dict
    programs: list  # each line of the reference, with its parsed "steps"


@cache
def read_workload(stem):
    summary = json.loads(stem.with_suffix(".json").read_text())
    with gzip.open(stem.with_suffix(".programs.jsonl.gz")) as lines:
        programs = [json.loads(line) for line in lines]
    for program in programs:
        program["steps"] = parse_steps(program["record"]["i"][1][1])
    (imported,) = read_task_file(stem.with_suffix(".task.pkl"))
    return Workload(imported.task, Hardware(*summary["hardware"].values()), summary, programs)


class _Guided(Choices):
    """Among steps, takes the one that the wanted program has. Other choices are all tried."""

    def __init__(self, wanted):
        super().__init__(Random(0))
        self.wanted = wanted

    def pick(self, options):
        if isinstance(options[-1], Step):
            return next((step for step in options if step in self.wanted), options[0])
        return super().pick(options)


def can_be_drawn(steps, sketches, hardware):
    """Whether, given their tile sizes, the random sampler can write exactly these steps."""
    draw = draw_gpu_program if hardware.gpu else draw_cpu_program
    for sketch in sketches:
        start = steps[: len(sketch.steps)]
        emptied = tuple(
            step.with_lengths((1,) * len(step.lengths))
            if n in sketch.holes and isinstance(step, Split)
            else step
            for n, step in enumerate(start)
        )
        choices = _Guided(steps[len(start) :])
        while emptied == sketch.steps and not choices.exhausted:
            try:
                candidate = draw(choices, Sketch(start, sketch.schedule), hardware)
            except ScheduleError:
                candidate = None
            if candidate and candidate.steps == steps:
                return True
            choices.finish()
    return False
