"""A bench: one device's worker and its compile workers, which turn a batch into labels."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Self

from tensorset.errors import TensorSetError
from tensorset.ir.compute import compute, placeholder
from tensorset.measure import compiling, running, system
from tensorset.measure.device import Description, Slot
from tensorset.measure.trial import Trial
from tensorset.measure.workers import Worker, WorkerDied, WorkerPool, WorkerTimeout
from tensorset.schedule.state import ScheduleError
from tensorset.tasks.task import Task

COMPILE_TIMEOUT_S = 60.0
START_TIMEOUT_S = 60.0  # of anything that the device's worker does besides running a program
# First visits go on for this long. Then those programs are visited again, and stored.
ROUND_S = 1.5
PATIENCE_S = 30.0  # how long to wait for a machine that stays busy, before labels are marked shared
_MEMORY_SHARE = 0.8  # of what there is, the most that a task may need
_GRACE_S = 0.25  # a visit also flushes caches and sends messages

_SELF_TEST_STEPS = {"llvm": '[["AN",1,0,3]]', "cuda": '[["AN",1,0,6]]'}


class TaskError(TensorSetError):
    """A task that cannot be measured here. It is no fault of any program, so nothing is stored."""


@dataclass(frozen=True)
class Batch:
    task: Task
    programs: Sequence[tuple[str, str]]  # (id, steps)
    timeout_s: float  # for one run of one program
    seed: int = 0
    inputs: Mapping[int, Path] = field(default_factory=dict)  # users' own, by position


class Bench:
    def __init__(self, slot: Slot, benches: int = 1) -> None:
        self.slot, self._host_memory = slot, system.usable_memory() // benches
        self._runner = Worker(slot.cores)
        self._compilers = WorkerPool(len(slot.compile_cores), slot.compile_cores)
        self._prepared: object = None  # what the device's worker holds the tensors of
        self._loaded: set[int] = set()
        self._patience_s = PATIENCE_S
        self._gaps: deque[float] = deque(maxlen=256)
        # Batches that it takes at once. Those that wait for the device keep the compile workers
        # busy, who would otherwise idle behind each batch's slowest program.
        self.capacity = 2 + len(slot.compile_cores) // 4 if slot.compiles_meanwhile else 1
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._compilers.__exit__()
        self._runner.stop()

    def interrupt(self) -> None:
        """From any thread: make whatever the bench is doing raise WorkerClosed."""
        self._compilers.interrupt()
        self._runner.close()

    def start(self) -> Description:
        """Open the device and measure a trivial kernel, so that a broken set-up shows at once."""
        for _ in self.slot.compile_cores:  # they start up while the device does
            self._compilers.submit(Worker.call, compiling.warm_up)
        self.description = self._open()
        x = placeholder("x", (32,))
        task = Task.of(compute("double", (32,), lambda i: x[i] * 2))
        steps = _SELF_TEST_STEPS[self.description.target.split()[0]]
        self._patience_s = 0
        ((trial,),) = self.measure(Batch(task, [("", steps)], START_TIMEOUT_S))
        self._patience_s = PATIENCE_S
        self._gaps.clear()
        if trial.status != "ok":
            raise TensorSetError(
                f"even a trivial kernel fails on {self.description.target} ({trial.status}), so "
                f"nothing was measured. `tset doctor` repeats this check.\n{trial.error}"
            )
        return self.description

    def measure(
        self,
        batch: Batch,
        go_on: Callable[[Trial], bool] = lambda _: True,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Iterator[list[Trial]]:
        """Finished trials, a few seconds' worth at a time.

        `go_on` sees each trial after its first visit, and can end the batch there. `is_wanted`
        is asked when the batch's turn on the device has come.
        """
        self._check_size(batch.task)
        futures = [self._compilers.submit(self._compile, batch.task, *p) for p in batch.programs]
        self._turn.acquire()
        try:
            if not is_wanted():
                return
            self._prepare(batch)
            if not self.slot.compiles_meanwhile:
                wait(futures)
            trials: list[Trial] = []
            began = time.monotonic()
            for future in futures:
                trials.append(future.result())
                self._visit(batch, trials[-1])
                if not go_on(trials[-1]):
                    break
                if time.monotonic() - began > ROUND_S:
                    yield self._finish(batch, trials)
                    trials, began = [], time.monotonic()
            if trials:
                yield self._finish(batch, trials)
        finally:
            self._turn.release()
            for future in futures:
                future.cancel()

    def _check_size(self, task: Task) -> None:
        # The device has every tensor. The host also has the inputs, and the reference of the rest.
        on_device = sum(tensor.nbytes for tensor in task.tensors)
        on_host = on_device + sum(t.nbytes * (4 if t.formula else 1) for t in task.tensors)
        for needed, memory in (
            (on_device, self.description.memory_bytes),
            (on_host, self._host_memory),
        ):
            if needed > _MEMORY_SHARE * memory:
                raise TaskError(
                    f"it needs about {needed / 2**30:.1f} GiB of memory, and there are "
                    f"{memory / 2**30:.1f} GiB. Measure it on a larger machine."
                )

    def _finish(self, batch: Batch, trials: list[Trial]) -> list[Trial]:
        """Visit the programs in turn until each is settled.

        A machine's speed drifts, so visits that are far apart tell more than runs in a row.
        """
        policy = self.description.policy
        while due := [t for t in trials if not t.is_settled(policy, self._patience_s > 0)]:
            began = time.monotonic()
            for trial in due:
                self._visit(batch, trial)
            if any(trial.status == "ok" and trial.visits[-1].disturbed for trial in due):
                self._patience_s -= time.monotonic() - began
        # Patience comes back with undisturbed work, not with one lucky visit on a busy machine.
        calm = sum(sum(visit.samples) for trial in trials for visit in trial.undisturbed)
        self._patience_s = min(max(self._patience_s, 0) + calm, PATIENCE_S)
        self._note_gaps(batch, [trial for trial in trials if trial.status == "ok"])
        for trial in trials:
            trial.binary = None
            if trial.status == "ok" and trial.latency > batch.timeout_s:
                trial.fail("run_timeout", _too_slow(batch))
        if self._runner.running:
            with suppress(WorkerDied):  # it will be replaced when it is next needed
                self._runner.call(running.unload)
        self._loaded.clear()
        return trials

    def _note_gaps(self, batch: Batch, good: list[Trial]) -> None:
        """A slow program runs once, and gets the uncertainty that recent programs have shown."""
        if good and not self._gaps and all(trial.gap is None for trial in good):
            self._visit(batch, min(good, key=lambda trial: trial.latency))
        self._gaps.extend(trial.gap for trial in good if trial.gap is not None)
        usual = median(self._gaps) if self._gaps else None
        for trial in good:
            trial.usual_gap = usual

    def _compile(self, worker: Worker, task: Task, program_id: str, steps: str) -> Trial:
        trial = Trial(program_id)
        arguments = self.description.compile, task.definition, steps
        try:
            trial.binary = _twice_if_killed(
                lambda: worker.call(
                    compiling.compile_program, *arguments, timeout=COMPILE_TIMEOUT_S
                )
            )
        except ScheduleError as error:
            trial.fail("invalid", error)
        except WorkerTimeout:
            trial.fail("compile_timeout", f"not compiled within {COMPILE_TIMEOUT_S:g} s")
        except TensorSetError as error:
            trial.fail("compile_error", error)
        return trial

    def _visit(self, batch: Batch, trial: Trial) -> None:
        if trial.status != "ok":
            return
        try:
            _twice_if_killed(lambda: self._run(batch, trial))
        except TaskError:
            raise
        except WorkerTimeout:
            trial.fail("run_timeout", _too_slow(batch))
        except WorkerDied as error:
            trial.fail("crashed", error)
        except TensorSetError as error:
            trial.fail("run_error", error)
        if trial.status != "ok":
            self._runner.stop()  # the program may have left the device or the tensors damaged

    def _run(self, batch: Batch, trial: Trial) -> None:
        self._prepare(batch)
        key, call = id(trial), self._runner.call
        is_new = key not in self._loaded
        if is_new:
            call(running.load, key, trial.binary, timeout=START_TIMEOUT_S)
            self._loaded.add(key)
        flushed = sum(tensor.nbytes for tensor in (*batch.task.inputs, *batch.task.outputs))
        visit = call(running.visit, key, timeout=batch.timeout_s + _GRACE_S + flushed * 1e-9)
        if is_new and (message := call(running.mismatch, timeout=START_TIMEOUT_S)):
            trial.fail("wrong_result", message)
        trial.visits.append(visit)

    def _open(self) -> Description:
        self._prepared = None
        self._loaded.clear()
        return self._runner.call(running.open_device, self.slot.open, timeout=START_TIMEOUT_S)

    def _prepare(self, batch: Batch) -> None:
        """Have the device's worker running, with the batch's tensors and their reference."""
        wanted = batch.task.definition, batch.seed, batch.inputs

        def prepare() -> None:
            if not self._runner.running:
                self._open()
            if self._prepared != wanted:
                self._prepared = None
                self._runner.call(running.prepare, *wanted)
                self._prepared = wanted

        try:
            _twice_if_killed(prepare)
        except TensorSetError as error:
            self._runner.stop()
            raise TaskError(f"its inputs and reference could not be set up: {error}") from error


def default_timeout(task: Task) -> float:
    """Room for a program that runs at a fifth of a GFLOP/s, which very few are slower than."""
    return math.ceil(10 + task.flops / 2e8)


def _too_slow(batch: Batch) -> str:
    return f"one run took over {batch.timeout_s:g} s\nRaise --timeout to let it finish."


def _twice_if_killed(action: Callable[[], Any]) -> Any:
    """A worker killed from outside says nothing about the program, unless that happens again."""
    try:
        return action()
    except WorkerDied as error:
        if not error.from_outside:
            raise
    return action()
