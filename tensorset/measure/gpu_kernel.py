"""A GPU program as a Python function."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from tensorset.measure.compiling import compile_program
from tensorset.measure.gpu import CUDA, Gpu, Platform
from tensorset.measure.kernel import Kernel
from tensorset.measure.targets import Target
from tensorset.measure.workers import call_in_worker
from tensorset.tasks.task import Task


class GpuKernel(Kernel):
    """It runs on the first GPU. Each call copies the inputs there, and the outputs back."""

    def __init__(self, task: Task, steps: str, target: Target, platform: Platform = CUDA) -> None:
        super().__init__(task)
        self._gpu = Gpu(target, 0, platform)
        self._lock = threading.Lock()
        compile_ = self._gpu.toolchain.compile
        binary = call_in_worker(compile_program, compile_, task.definition, steps)
        sizes = [tensor.nbytes for tensor in (*self.task.inputs, *self.task.outputs)]
        driver = self._gpu.driver
        with driver.current():
            self._program = self._gpu.load(binary)
            self._memories = [driver.allocate(size) for size in (*sizes, *binary.buffer_bytes)]

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        driver = self._gpu.driver
        with self._lock, driver.current():
            for memory, array in zip(self._memories, inputs):
                driver.upload(memory, array)
            self._gpu.launch(self._program, self._memories)
            for memory, array in zip(self._memories[len(inputs) :], outputs):
                driver.download(array, memory)
