"""Where a target's programs are timed on this host."""

from __future__ import annotations

from collections.abc import Sequence

from tensorset.errors import UsageError
from tensorset.measure.cpu import cpu_slots
from tensorset.measure.device import Slot
from tensorset.measure.targets import Target


def slots_for(
    target: Target, threads: int | None = None, device: str | int | Sequence[int] | None = None
) -> list[Slot]:
    if device is not None:
        raise UsageError("--device chooses GPUs. Add --target cuda, or leave it out.")
    return cpu_slots(target, threads)
