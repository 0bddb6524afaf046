"""A CPU whose compiler breaks chosen programs, so that workers really crash, hang and abort."""

import os
import re
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tensorset.codegen import llvm, processors
from tensorset.codegen.compiler import CpuKernel, cpu_module
from tensorset.measure.cpu import CpuDevice, cpu_slots

_ENTRY = r"(define void @kernel.*\nentry:\n)"
_EDITS = {
    "segfault": (_ENTRY, r"\1  store volatile i32 0, ptr inttoptr (i64 8 to ptr)\n"),
    "hang": (_ENTRY, r"\1  br label %spin\nspin:\n  br label %spin\nrest:\n"),
    "abort": (_ENTRY, r"\1  call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)\n"),
    "wrong": (r"float 0x4000000000000000|0x4000000000000000", lambda m: m[0].replace("400", "401")),
    "idle": (r"store (?=float|<)", "; "),
}
FAULTS = ("none", *_EDITS, "memory", "stall", "killed once")


def steps_with(fault, variant=0):
    """Steps for a one-stage task. The unroll limit, which does no harm, names the fault."""
    return f'[["PR",1,0,"auto_unroll_max_step${100 * (1 + variant) + FAULTS.index(fault)}"]]'


def _compile(folder, every, schedule):
    limits = list(schedule.stages[1].unroll_limits.values())
    fault = every or (FAULTS[limits[0] % 100] if limits else "none")
    marker = Path(folder, "killed")
    if fault == "killed once" and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "stall":
        signal.pause()
    if fault == "memory":
        np.empty(2**60, np.uint8)
    text, needs = cpu_module(schedule, processors.host())
    if fault in _EDITS:
        text = re.sub(*_EDITS[fault], text)
    return CpuKernel(llvm.to_object(processors.host().machine, text), needs)


class _Device(CpuDevice):
    def __init__(self, folder, every, *arguments):
        super().__init__(*arguments)
        self.compile = partial(_compile, folder, every)

    def describe(self):
        return replace(super().describe(), compile=self.compile)


def slots(folder, every=None):
    """In place of `slots_for`. `every` is a fault that all programs have, the self-test's too."""

    def slots_for(target, threads, _):
        found = cpu_slots(target, threads)
        return [replace(s, open=partial(_Device, folder, every, target, s.cores)) for s in found]

    return slots_for
