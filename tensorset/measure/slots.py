"""Where a target's programs are timed on this host."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from tensorset.errors import UsageError
from tensorset.measure import system
from tensorset.measure.cpu import cpu_slots
from tensorset.measure.cuda import CudaDevice
from tensorset.measure.device import Slot
from tensorset.measure.gpu import CUDA, Platform
from tensorset.measure.targets import Target
from tensorset.measure.workers import call_in_worker

Devices = str | int | Sequence[int] | None

# With fewer cores than this for each GPU, its worker would mostly wait for the compile workers.
_CORES_TO_SPARE_ONE = 4
_COUNTING_TIMEOUT_S = 60


def slots_for(target: Target, threads: int | None = None, device: Devices = None) -> list[Slot]:
    if target.kind == "cuda":
        if threads is not None:
            raise UsageError("--threads is for programs on the CPU. Leave it out with cuda.")
        return cuda_slots(target, device, CUDA)
    if device is not None:
        raise UsageError("--device chooses GPUs. Add --target cuda, or leave it out.")
    return cpu_slots(target, threads)


def cuda_slots(target: Target, device: Devices, platform: Platform) -> list[Slot]:
    """A core for each GPU's worker, and an equal share of the rest for its compile workers."""
    target.check_arch()
    ordinals, cores = _ordinals(device, platform), system.usable_cores()
    slots = []
    for number, ordinal in enumerate(ordinals):
        share = cores[number % len(cores) :: len(ordinals)]
        compiling = share[1:] if len(share) >= _CORES_TO_SPARE_ONE else share
        open_ = partial(CudaDevice, target, ordinal, platform)
        slots.append(Slot(open_, share[:1], compiling, compiles_meanwhile=True))
    return slots


def _ordinals(device: Devices, platform: Platform) -> list[int]:
    if device is None:
        return [0]
    text = str(device) if isinstance(device, (str, int)) else ",".join(map(str, device))
    if text.strip().lower() == "all":
        # This process never starts CUDA.
        count = call_in_worker(platform.driver.count, timeout=_COUNTING_TIMEOUT_S)
        return list(range(max(count, 1)))  # opening a GPU that is not there says so
    numbers = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,3}", number) for number in numbers):
        raise UsageError(f"--device takes a number, a list such as 0,2, or all; not {text!r}.")
    return sorted(set(map(int, numbers)))
