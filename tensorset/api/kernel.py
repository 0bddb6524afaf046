"""A stored program as a Python function."""

from __future__ import annotations

from tensorset.api.stored import load_task, program_row
from tensorset.measure.gpu_kernel import GpuKernel
from tensorset.measure.kernel import HostKernel, Kernel
from tensorset.measure.targets import Target
from tensorset.store.store import Store


def kernel(store: Store, program_id: str, target: str = "llvm") -> Kernel:
    """Compile a program. `kernel(*inputs)` takes the task's inputs and gives a list of arrays."""
    parsed = Target.parse(target)
    task_id, full_id = store.resolve(program_id, ["program"])
    assert full_id is not None
    program = program_row(store, task_id, full_id, parsed)
    kind = GpuKernel if parsed.kind == "cuda" else HostKernel
    return kind(load_task(store, task_id), program["steps"], parsed)
