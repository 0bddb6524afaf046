"""The tables of a dataset and their columns (docs/dataset.md)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tensorset.store.columns import positions

FORMAT = 1

STATUSES = (
    "ok",
    "invalid",
    "compile_error",
    "compile_timeout",
    "run_error",
    "run_timeout",
    "wrong_result",
    "crashed",
)

Rows: TypeAlias = Sequence[Mapping[str, Any]] | pa.Table


@dataclass(frozen=True)
class Schema:
    name: str
    columns: pa.Schema
    required: tuple[str, ...]  # the columns that are never null
    key: tuple[str, ...]  # rows that agree in these columns are one row
    sorted_by: str = "task_id"
    group_rows: int = 8192  # a row group ends at the first change of task after this many rows

    def conform(self, rows: Rows) -> pa.Table:
        """`rows` with exactly this table's columns. Those that are left out are null."""
        given = rows.column_names if isinstance(rows, pa.Table) else set().union(*rows)
        if unknown := sorted(set(given) - set(self.columns.names)):
            raise ValueError(f"{self.name} has no column {unknown[0]}")
        if not isinstance(rows, pa.Table):
            rows = pa.Table.from_pylist(rows, schema=self.columns)
        table = with_columns(rows, self.columns)
        self.check_filled(table)
        if self.name == "measurements" and unsound_results(table).any():
            raise ValueError("a measurement has an impossible status or latency")
        return table

    def check_filled(self, table: pa.Table) -> None:
        for name in self.required:
            if name in table.column_names and table[name].null_count:
                raise ValueError(f"a row of {self.name} has no {name}")


def unsound_results(measurements: pa.Table) -> NDArray[np.bool_]:
    """Rows with an unknown status, an `ok` and no positive latency, or a failure and a latency."""
    status = positions(measurements["status"], STATUSES)
    latency = measurements["latency_s"].to_numpy()
    timed = np.isfinite(latency) & (latency > 0)
    return (status < 0) | np.where(status == 0, ~timed, ~np.isnan(latency))


def with_columns(table: pa.Table, columns: pa.Schema) -> pa.Table:
    """`table` cast to `columns`, with nulls for those that it lacks."""
    if table.schema.equals(columns):
        return table
    arrays = [
        table[field.name].cast(field.type)
        if field.name in table.column_names
        else pa.nulls(table.num_rows, field.type)
        for field in columns
    ]
    return pa.Table.from_arrays(arrays, schema=columns)


def _columns(**types: pa.DataType) -> pa.Schema:
    return pa.schema(types.items())


def _list_of(element: pa.DataType) -> pa.DataType:
    return pa.list_(pa.field("element", element))  # the name that Parquet gives back


_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()

_TASKS = Schema(
    "tasks",
    _columns(
        task_id=_TEXT,
        name=_TEXT,
        flops=_INT,
        input_shapes=_list_of(_list_of(_INT)),
        output_shapes=_list_of(_list_of(_INT)),
        dag=_TEXT,
        definition=_TEXT,
    ),
    required=("task_id", "name", "flops", "definition"),
    key=("task_id",),
    group_rows=512,
)

_NETWORKS = Schema(
    "networks",
    _columns(network=_TEXT, task_id=_TEXT, weight=_INT),
    required=("network", "task_id", "weight"),
    key=("network", "task_id"),
    sorted_by="network",
)

_WORKLOADS = Schema(
    "workloads",
    _columns(workload_key=_TEXT, target_kind=_TEXT, task_id=_TEXT),
    required=("workload_key", "target_kind", "task_id"),
    key=("workload_key", "target_kind", "task_id"),
)

_MACHINES = Schema(
    "machines",
    _columns(
        machine_id=_TEXT,
        hardware_id=_TEXT,
        kind=_TEXT,
        model=_TEXT,
        cores=_INT,
        memory_bytes=_INT,
        caches=_list_of(_INT),  # bytes of each data cache, level 1 first
        driver=_TEXT,
        limits=_TEXT,  # JSON
        versions=_TEXT,  # JSON
    ),
    required=("machine_id", "hardware_id", "kind"),
    key=("machine_id",),
    sorted_by="machine_id",
)

_RUNS = Schema(
    "runs",
    _columns(
        run_id=_TEXT,
        machine_id=_TEXT,
        command=_TEXT,
        target=_TEXT,
        threads=_INT,
        policy=_TEXT,  # JSON
        codegen_version=_INT,
        seed=_INT,
        started=_FLOAT,  # Unix seconds
        settings_id=_TEXT,
    ),
    required=("run_id", "machine_id", "command", "target", "settings_id"),
    key=("run_id",),
    sorted_by="machine_id",
)

_PROGRAMS = Schema(
    "programs",
    _columns(
        program_id=_TEXT,
        task_id=_TEXT,
        target_kind=_TEXT,
        steps=_TEXT,
        origin=_TEXT,
        workload_key=_TEXT,  # this and run_id are for imported programs only
        run_id=_TEXT,
    ),
    required=("program_id", "task_id", "target_kind", "steps"),
    key=("program_id", "target_kind"),  # a list of steps can be valid on both kinds
    group_rows=4096,
)

_MEASUREMENTS = Schema(
    "measurements",
    _columns(
        program_id=_TEXT,
        task_id=_TEXT,
        machine_id=_TEXT,
        run_id=_TEXT,
        target=_TEXT,
        status=_TEXT,
        latency_s=_FLOAT,
        costs_s=_list_of(_FLOAT),
        uncertainty=_FLOAT,
        error=_TEXT,
        timestamp=_FLOAT,  # Unix seconds
        registers=_list_of(_INT),
        spill_bytes=_list_of(_INT),
        throttled=pa.bool_(),
        shared=pa.bool_(),
        workload_key=_TEXT,  # this and the rest are for imported records only
        error_no=_INT,
        wall_s=_FLOAT,
    ),
    required=("program_id", "task_id", "machine_id", "run_id", "target", "status"),
    key=("program_id", "run_id", "status", "latency_s", "timestamp", "wall_s"),
)

# A table comes after those that it refers to.
SCHEMAS = {
    schema.name: schema
    for schema in (_TASKS, _NETWORKS, _WORKLOADS, _MACHINES, _RUNS, _PROGRAMS, _MEASUREMENTS)
}

# Text with few distinct values, which is stored and scanned as codes into a dictionary.
REPETITIVE = (
    "task_id",
    "machine_id",
    "run_id",
    "target",
    "target_kind",
    "status",
    "error",
    "origin",
    "workload_key",
    "network",
)
