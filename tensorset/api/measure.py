"""Checking and timing the programs that this machine has not measured."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tensorset.api.given_inputs import Given, read_inputs, store_inputs
from tensorset.api.plan import Plan
from tensorset.api.progress import Progress, silent
from tensorset.api.sample import DEFAULT_PROGRAMS, top_up
from tensorset.api.stored import load_task, selected_tasks
from tensorset.errors import UsageError
from tensorset.measure.bench import Batch, Bench, default_timeout
from tensorset.measure.campaign import Finished, GaveUp, Limits, Work, run_campaign, started
from tensorset.measure.records import machine_row
from tensorset.measure.slots import slots_for
from tensorset.measure.targets import Target
from tensorset.store.compaction import compact
from tensorset.store.coverage import program_counts
from tensorset.store.files import turn
from tensorset.store.selection import ALL_TASKS, Selection
from tensorset.store.store import Store

_COMPACT_EVERY = 64  # files
_POSITIVE = ("programs", "limit", "batch_size", "threads", "timeout", "max_errors", "time_budget")


@dataclass
class Measured:
    measured: int = 0
    statuses: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    remaining: int = 0  # programs that a time budget or a failing task left
    shared: int = 0  # labels taken while other work had the device
    skipped: dict[str, str] = field(default_factory=dict)  # by task id, why it was given up
    commonest_error: str | None = None

    @property
    def failed(self) -> bool:
        """Whether there was work to do, and it gave no label."""
        return "ok" not in self.statuses and bool(self.measured or self.remaining)


def measure(
    store: Store,
    *,
    target: str = "llvm",
    target_host: str | None = None,
    programs: int | None = None,
    limit: int | None = None,
    batch_size: int = 128,
    threads: int | None = None,
    device: str | int | Sequence[int] | None = None,
    timeout: float | None = None,
    max_errors: int = 32,
    time_budget: float | None = None,
    seed: int = 0,
    again: bool = False,
    retry_failed: bool = False,
    inputs: Mapping[int | str, Given] | None = None,
    verbose: bool = False,
    selection: Selection = ALL_TASKS,
    progress: Progress = silent,
    say: Callable[[str], None] = lambda _: None,
) -> Measured:
    """docs/commands.md explains the options. `say` gets messages for the user as they arise."""
    began = time.monotonic()
    parsed = Target.parse(target)
    check_options(
        target_host,
        programs=programs,
        limit=limit,
        batch_size=batch_size,
        threads=threads,
        timeout=timeout,
        max_errors=max_errors,
        time_budget=time_budget,
    )
    slots = slots_for(parsed, threads, device)
    with started(slots) as benches:
        task_ids = selected_tasks(store, selection)
        store.check_writable()
        if inputs:
            if len(task_ids) != 1:
                raise UsageError("--input is for one task. Choose it with --task.")
            store_inputs(store, task_ids[0], read_inputs(load_task(store, task_ids[0]), inputs))
        counts = program_counts(store, parsed.kind, task_ids)
        wanting = [task_id for task_id in task_ids if programs or not counts[task_id]]
        hardware = parsed.hardware(threads)
        top_up(store, wanting, parsed.kind, hardware, programs or DEFAULT_PROGRAMS, seed, progress)

        limits = Limits(batch_size, max_errors, began + (time_budget or math.inf))
        result = Measured()
        with _turns(store, benches, say):
            for group in _by_hardware(benches):
                plan = Plan(store, group, task_ids, seed, again, retry_failed, limit)
                _Measuring(plan, timeout, verbose, result, say).run(limits, progress)
    if result.measured:
        compact(store)
    result.seconds = time.monotonic() - began
    return result


def check_options(target_host: str | None = None, **options: Any) -> None:
    """Refuse those of `measure`'s options that cannot be right."""
    for name in _POSITIVE:
        if options.get(name) is not None and not 0 < options[name] < 1e9:
            raise UsageError(f"--{name.replace('_', '-')} must be above 0 and below 1e9.")
    # No host code is generated, so there is nothing for it to change; TenSet's scripts pass it.
    if target_host is not None and Target.parse(target_host).kind != "llvm":
        raise UsageError("--target-host must be an llvm target.")


@contextmanager
def _turns(store: Store, benches: Sequence[Bench], say: Callable[[str], None]) -> Iterator[None]:
    """Have these devices to ourselves, or two commands would disturb and repeat each other."""
    with ExitStack() as stack:
        for machine_id in sorted(
            {machine_row(bench.description)["machine_id"] for bench in benches}
        ):
            folder = store.path / ".turns" / machine_id
            folder.mkdir(parents=True, exist_ok=True)
            if not stack.enter_context(turn(folder, wait=False)):
                say("Waiting for another `tset measure` of this dataset on this device to end.")
                stack.enter_context(turn(folder))
        yield


def _by_hardware(benches: Sequence[Bench]) -> list[list[Bench]]:
    """Devices of one kind share the programs; each other kind gets all of them too."""
    groups: dict[tuple[str, str], list[Bench]] = {}
    for bench in benches:
        key = machine_row(bench.description)["hardware_id"], bench.description.target
        groups.setdefault(key, []).append(bench)
    return list(groups.values())


@dataclass
class _Measuring:
    plan: Plan
    timeout: float | None
    verbose: bool
    result: Measured
    say: Callable[[str], None]
    errors: Counter[str] = field(default_factory=Counter)
    introduced: set[str] = field(default_factory=set)

    def run(self, limits: Limits, progress: Progress) -> None:
        plan, result = self.plan, self.result
        total, visited, files = sum(work.left for work in plan.works), 0, 0
        result.remaining += total
        with closing(run_campaign(plan.benches, plan.works, self.take, limits)) as events:
            for event in events:
                if isinstance(event, Finished):
                    self.keep(event)
                    files += 1
                    if files % _COMPACT_EVERY == 0:
                        compact(plan.store)
                elif isinstance(event, GaveUp):
                    result.skipped[event.work.task_id] = event.reason
                    name = load_task(plan.store, event.work.task_id).name
                    self.say(f"Leaving task {event.work.task_id[:8]} ({name}): {event.reason}")
                else:
                    visited += 1
                    failed = self.errors.total()
                    progress("programs measured", visited, total, f"{failed} failed" * (failed > 0))
        if self.errors:
            result.commonest_error = self.errors.most_common(1)[0][0]

    def take(self, work: Work, count: int) -> Batch:
        plan = self.plan
        task = load_task(plan.store, work.task_id)
        if self.verbose and work.task_id not in self.introduced:
            self.introduced.add(work.task_id)
            self.say(f"Task {task.id} ({task.name}), {task.flops:,} FLOPs\n{task.dag}\n")
        timeout = self.timeout or default_timeout(task)
        inputs = plan.inputs.get(work.task_id, {})
        read_inputs(task, inputs)  # the files may have been changed since they were stored
        return Batch(task, plan.take(work.task_id, count), timeout, plan.seed, inputs)

    def keep(self, event: Finished) -> None:
        rows = [trial.to_row() for trial in event.trials]
        self.plan.keep(event.bench, event.work.task_id, rows)
        result = self.result
        result.measured += len(rows)
        result.remaining -= len(rows)
        for row in rows:
            result.statuses[row["status"]] = result.statuses.get(row["status"], 0) + 1
            result.shared += bool(row.get("shared"))
            if row["status"] != "ok":
                self.errors[f"{row['status']}: {row['error']}"] += 1
