"""What workers do for a bench: compile programs, or own the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tensorset.codegen import llvm
from tensorset.measure.device import Description, Device, Visit
from tensorset.schedule.state import Schedule
from tensorset.schedule.steps import parse_steps, replay
from tensorset.tasks.expected import expect
from tensorset.tasks.inputs import make_inputs
from tensorset.tasks.task import Task

_task = lru_cache(maxsize=4)(Task.from_definition)


def warm_up() -> None:
    llvm.initialize()


def compile_program(compile_: Callable[[Schedule], Any], definition: str, steps: str) -> Any:
    return compile_(replay(_task(definition), parse_steps(steps)))


# The state of the worker that owns the device.
_device: Device
_loaded: dict[int, Any] = {}


def open_device(open_: Callable[[], Device]) -> Description:
    global _device
    _device = open_()
    return _device.describe()


def prepare(definition: str, seed: int, given: Mapping[int, Path]) -> None:
    task = _task(definition)
    inputs = make_inputs(task, seed)
    for number, path in given.items():
        inputs[number] = np.load(path)
    _device.prepare(task, inputs, expect(task, inputs))


def load(key: int, binary: Any) -> None:
    _loaded[key] = _device.load(binary)
    _device.arm(_loaded[key])


def visit(key: int) -> Visit:
    return _device.visit(_loaded[key])


def mismatch() -> str | None:
    return _device.mismatch()


def unload() -> None:
    _loaded.clear()
