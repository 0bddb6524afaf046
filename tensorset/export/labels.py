"""From measurements to labels: one row for each program on each machine and target."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from tensorset.store.columns import Integers, coded, positions, starts
from tensorset.store.pools import Runs, pools_of
from tensorset.store.records import Records

MEASUREMENT_COLUMNS = ("task_id", "program_id", "run_id", "status", "latency_s", "shared")

COLUMNS = pa.schema(
    [
        ("task_id", pa.string()),
        ("program_id", pa.string()),
        ("machine_id", pa.string()),
        ("hardware_id", pa.string()),
        ("target", pa.string()),
        ("settings_id", pa.string()),
        ("steps", pa.string()),
        ("origin", pa.string()),
        ("flops", pa.int64()),
        ("status", pa.string()),
        ("measurements", pa.int64()),
        ("latency_s", pa.float64()),
        ("shared", pa.bool_()),
        ("throughput", pa.float64()),
        ("split", pa.string()),
    ]
)

_CHUNK_ROWS = 1 << 15  # with features, about 100 MB


def label_chunks(
    records: Records,
    runs: Runs,
    flops: Mapping[str, int],
    splits: Mapping[str, str],
    min_programs: int,
    include_failed: bool,
) -> Iterator[pa.Table]:
    """Tables of `COLUMNS`, in order of task, pool and machine, and then as programs were stored."""
    measurements = records.measurements
    if not measurements.num_rows:
        return
    source, sources = runs.sources(measurements["run_id"])
    task = positions(measurements["task_id"], records.task_ids).astype(np.int64)
    label = (task * len(sources) + source) * records.programs.num_rows + records.program_rows
    shared = measurements["shared"].fill_null(False).to_numpy()
    row, latency, count = _combine(measurements, label, shared)

    pool_of_source, pools = pools_of(sources)
    task, source, program = task[row], source[row], records.program_rows[row]
    throughput, good = _compare(latency, task * len(pools) + pool_of_source[source], program)
    keep = np.flatnonzero((good >= min_programs) & (include_failed | ~np.isnan(latency)))

    by_task = pa.table(
        {
            "task_id": records.task_ids,
            "flops": [flops[task_id] for task_id in records.task_ids],
            "split": [splits[task_id] for task_id in records.task_ids],
        }
    )
    by_source = pa.Table.from_pylist([{"machine_id": m, **pool._asdict()} for pool, m in sources])
    by_program = records.programs.select(["program_id", "steps", "origin"]).combine_chunks()
    status, statuses = coded(measurements["status"])
    for start in range(0, len(keep), _CHUNK_ROWS):
        part = keep[start : start + _CHUNK_ROWS]
        columns = {
            "status": statuses.take(status[row[part]]),
            "measurements": count[part],
            "latency_s": pa.array(latency[part], from_pandas=True),  # NaN becomes null
            "shared": shared[row[part]],
            "throughput": pa.array(throughput[part], from_pandas=True),
        }
        for table, rows in ((by_task, task), (by_source, source), (by_program, program)):
            columns.update(zip(table.column_names, table.take(rows[part]).columns))
        yield pa.table(columns).select(COLUMNS.names).cast(COLUMNS)


def _combine(
    measurements: pa.Table, label: Integers, shared: np.ndarray
) -> tuple[Integers, np.ndarray, Integers]:
    """For each label in order: the row that gives its status, its latency or NaN, and a count.

    The latency is the median of the good measurements, and the count is theirs. Those that
    `shared` the device count only where there are no others. A program that has once given a
    wrong result gets no latency, whatever it did at other times.
    """
    outcome = positions(measurements["status"], ["ok", "wrong_result"])
    latency = np.where(outcome == 0, measurements["latency_s"].to_numpy(), np.nan)
    if shared.any():
        latency[shared & np.isin(label, label[~shared & (outcome == 0)])] = np.nan
    order = np.argsort(label, kind="stable")
    first = starts(label[order])
    if len(first) < len(order):
        order = np.lexsort((latency, outcome != 1, label))  # wrong first, and NaN last
    latency = latency[order]
    count = np.add.reduceat(~np.isnan(latency), first, dtype=np.int64)
    count[outcome[order[first]] == 1] = 0
    lower, upper = first + np.maximum(count - 1, 0) // 2, first + count // 2
    return order[first], (latency[lower] + latency[upper]) / 2, count


def _compare(
    latency: np.ndarray, group: Integers, program: Integers
) -> tuple[np.ndarray, Integers]:
    """For each row: its sorted group's best latency over its own, and the group's good programs."""
    first = starts(group)
    number = np.repeat(np.arange(len(first)), np.diff(first, append=len(group)))
    throughput = np.fmin.reduceat(latency, first)[number] / latency
    # Machines of one kind may have measured the same program, which counts once.
    width = int(program.max()) + 1
    pairs = np.sort((number * width + program)[~np.isnan(latency)])
    return throughput, np.bincount(pairs[starts(pairs)] // width, minlength=len(first))[number]
