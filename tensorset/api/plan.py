"""What remains for one kind of hardware to measure, and where its results go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tensorset.api.given_inputs import digest_of, stored_inputs
from tensorset.measure.bench import Bench
from tensorset.measure.campaign import Work
from tensorset.measure.records import machine_row, run_row
from tensorset.store import coverage
from tensorset.store.store import Store


class Plan:
    def __init__(
        self,
        store: Store,
        benches: Sequence[Bench],
        task_ids: Sequence[str],
        seed: int,
        again: bool,
        retry_failed: bool,
        limit: int | None,
    ) -> None:
        self.store, self.benches, self.seed = store, benches, seed
        self._again, self._retry_failed = again, retry_failed
        self._machine = machine_row(benches[0].description)
        self.inputs = stored_inputs(store)
        # Labels taken on users' own inputs are of a run of their own, and pooled with no others.
        self._digests = {t: digest_of(self.inputs[t]) for t in task_ids if t in self.inputs}
        self._runs: dict[tuple[str, str | None], dict[str, Any]] = {}
        self._earlier = {d: self._earlier_runs(d) for d in (None, *self._digests.values())}
        self._queues: dict[str, np.ndarray] = {}  # positions among each task's programs

        done: Counter[str] = Counter()
        for digest, run_ids in self._earlier.items():
            tasks = [t for t in task_ids if self._digests.get(t) == digest]
            done += coverage.measured_counts(store, run_ids, tasks, retry_failed)
        counts = coverage.program_counts(store, self._machine["kind"], task_ids)
        self.works = [
            Work(t, done[t], max(min(counts[t], limit or counts[t]) - done[t], 0)) for t in task_ids
        ]

    def take(self, task_id: str, count: int) -> list[tuple[str, str]]:
        """The ids and steps of the task's next programs."""
        kind = self._machine["kind"]
        programs = coverage.task_programs(self.store, task_id, kind)
        if task_id not in self._queues:
            earlier = self._earlier[self._digests.get(task_id)]
            due = coverage.unmeasured_programs(
                self.store, task_id, kind, earlier, self._retry_failed
            )
            is_due = pc.is_in(programs["program_id"], due["program_id"].combine_chunks())
            self._queues[task_id] = pc.indices_nonzero(is_due).to_numpy().astype(np.uint32)
        positions, self._queues[task_id] = np.split(self._queues[task_id], [count])
        taken = programs.take(positions)
        return list(zip(taken["program_id"].to_pylist(), taken["steps"].to_pylist()))

    def keep(self, bench: Bench, task_id: str, rows: list[dict[str, Any]]) -> None:
        key = bench.description.identity, self._digests.get(task_id)
        if key not in self._runs:
            self._runs[key] = self._run(bench, key[1])
            self.store.add("machines", [machine_row(bench.description)])
            self.store.add("runs", [self._runs[key]])
        common = {name: self._runs[key][name] for name in ("run_id", "machine_id", "target")}
        self.store.add("measurements", [row | common | {"task_id": task_id} for row in rows])

    def _run(self, bench: Bench, digest: str | None) -> dict[str, Any]:
        # Programs that run at once on one CPU share its last cache and its memory.
        at_once = len(self.benches) if self._machine["kind"] == "llvm" else 1
        return run_row(bench.description, self.seed, at_once=at_once, inputs=digest)

    def _earlier_runs(self, digest: str | None) -> list[str]:
        if self._again:
            return []
        run = self._run(self.benches[0], digest)
        hardware_id = self._machine["hardware_id"]
        return coverage.comparable_runs(self.store, hardware_id, run["target"], run["settings_id"])
