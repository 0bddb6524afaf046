"""A program as a Python function."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tensorset.codegen import llvm, processors
from tensorset.codegen.compiler import compile_for_cpu
from tensorset.errors import UsageError
from tensorset.measure import native, system
from tensorset.measure.compiling import compile_program
from tensorset.measure.targets import Target
from tensorset.measure.workers import call_in_worker
from tensorset.tasks.task import Task


class Kernel:
    """`kernel(*inputs)` gives a list of new arrays. It runs in the calling process."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        wanted = self.task.inputs
        if len(inputs) != len(wanted):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in wanted)
            raise UsageError(
                f"the kernel takes {len(wanted)} inputs ({shapes}), not {len(inputs)}."
            )
        arrays = []
        for number, (given, tensor) in enumerate(zip(inputs, wanted)):
            array = _as_array(given, number)
            if array.shape != tensor.shape or array.dtype != tensor.dtype:
                raise UsageError(
                    f"input {number} must be {tensor.dtype}{list(tensor.shape)}, "
                    f"and is {array.dtype}{list(array.shape)}."
                )
            arrays.append(np.require(array, requirements=["C", "A"]))
        outputs = [native.aligned_array(tensor.shape, tensor.dtype) for tensor in self.task.outputs]
        self.run(arrays, outputs)
        return outputs

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        raise NotImplementedError


class HostKernel(Kernel):
    def __init__(self, task: Task, steps: str, target: Target) -> None:
        super().__init__(task)
        compile_ = partial(compile_for_cpu, processor=processors.on_this_host(target.processor()))
        code, self._needs = call_in_worker(compile_program, compile_, task.definition, steps)
        self._library = llvm.Library(code, "kernel")
        self._threads = min(target.cores or 2**31, len(system.usable_cores()))
        self._workspace = native.aligned_bytes(self._needs.workspace_bytes(self._threads))
        tensors = [self.task.inputs[packing.input] for packing in self._needs.packings]
        self._packed = [native.aligned_array(tensor.shape, tensor.dtype) for tensor in tensors]

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        pool, lock = _shared_pool(self._threads, os.getpid())
        arguments = [*inputs, *outputs, self._workspace]
        with lock:
            for packing, packed in zip(self._needs.packings, self._packed):
                pool.pack(inputs[packing.input], packing, packed)
                arguments[packing.input] = packed
            pool.time(self._library.address("kernel"), native.address_table(arguments))


@cache
def _shared_pool(threads: int, process: int) -> tuple[native.ThreadPool, threading.Lock]:
    """One for each `process`, since a fork has none of its parent's threads."""
    return native.ThreadPool(range(threads), pinned=False), threading.Lock()


def _as_array(given: Any, number: int) -> np.ndarray:
    if isinstance(given, (np.ndarray, np.generic)):
        return np.asarray(given)
    try:
        return np.from_dlpack(given, device="cpu")
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"input {number} must be a NumPy array or a DLPack tensor: {error}"
        ) from None
