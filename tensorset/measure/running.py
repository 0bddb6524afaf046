"""What the worker that owns a device does. Its state is this module's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorset.measure.device import Description, Device, Visit
from tensorset.tasks.expected import expect
from tensorset.tasks.inputs import make_inputs
from tensorset.tasks.task import Task

_device: Device
_loaded: dict[int, Any] = {}


def open_device(open_: Callable[[], Device]) -> Description:
    global _device
    _device = open_()
    return _device.describe()


def prepare(definition: str, seed: int, given: Mapping[int, Path]) -> None:
    task = Task.from_definition(definition)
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
