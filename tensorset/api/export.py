"""Writing a dataset's records as one training table, or as an Ansor log."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tensorset.api.progress import Progress, silent
from tensorset.errors import TensorSetError, UsageError
from tensorset.export import labels
from tensorset.export.features.columns import FIELDS, METADATA, FeatureColumns
from tensorset.export.splits import SPLITS, split_of
from tensorset.export.table import write_table
from tensorset.store.files import replacing
from tensorset.store.pools import Runs
from tensorset.store.records import read_records
from tensorset.store.selection import ALL_TASKS, Selection, select_tasks
from tensorset.store.store import Store

_DEFAULT_OUTPUTS = {"parquet": "train.parquet", "ansor": "records.json"}


@dataclass(frozen=True)
class Exported:
    path: str
    format: str
    rows: int
    tasks: int
    splits: dict[str, int]  # rows in each; empty for a log
    without_features: int = 0  # programs that do not lower, whose features are null
    beside: Sequence[str] = ()  # what TVM needs to replay the tasks of a log that were born here


def export(
    store: Store,
    *,
    output: str | os.PathLike[str] | None = None,
    format: str = "parquet",
    target: str | None = None,
    features: bool = True,
    split: str = "task",
    hold_out: Sequence[str] = (),
    min_programs: int = 1,
    include_failed: bool = False,
    selection: Selection = ALL_TASKS,
    progress: Progress = silent,
) -> Exported:
    """Write `output`, which appears whole or not at all. docs/dataset.md has the columns."""
    path = output_path(store, output, format)
    if split != "task":
        raise UsageError(f"there is no split called {split}. The only one is task.")
    store.check_exists()
    runs = Runs(store)
    run_ids = runs.ids_on(target) if target else None
    if format == "ansor":
        if hold_out or min_programs > 1:
            raise UsageError("--hold-out and --min-programs are for a table, not for a log.")
        return _export_log(store, path, runs, run_ids, selection, progress)

    filter = {"run_id": run_ids} if run_ids else {}
    task_ids = select_tasks(store, selection)
    held_networks = Selection(networks=hold_out)
    held_out = set(select_tasks(store, held_networks)) if hold_out else set()
    splits = {task_id: split_of(task_id, held_out) for task_id in task_ids}
    flops = dict(zip(*store.read("tasks", ["task_id", "flops"]).to_pydict().values()))

    columns = labels.COLUMNS
    metadata = {"split": split, "hold_out": held_networks.networks, "min_programs": min_programs}
    chunks: Generator[pa.Table] = (
        chunk
        for records in read_records(store, task_ids, labels.MEASUREMENT_COLUMNS, filter)
        for chunk in labels.label_chunks(records, runs, flops, splits, min_programs, include_failed)
    )
    feature_columns = FeatureColumns(store)
    if features:
        chunks = feature_columns.added_to(chunks)
        columns, metadata = pa.schema([*columns, *FIELDS]), metadata | METADATA

    rows: Counter[str] = Counter()
    with replacing(path) as draft, closing(chunks):
        write_table(draft, columns, _counting(chunks, rows, task_ids, progress), metadata)
        if not rows:
            raise TensorSetError(f"there is nothing to export: {_why_empty(store, task_ids)}")
    by_split = {name: sum(n for task, n in rows.items() if splits[task] == name) for name in SPLITS}
    return Exported(str(path), format, rows.total(), len(rows), by_split, feature_columns.missing)


def _export_log(
    store: Store,
    path: Path,
    runs: Runs,
    run_ids: list[str] | None,
    selection: Selection,
    progress: Progress,
) -> Exported:
    from tensorset.api.export_log import LogExport  # a table does without the log's machinery

    task_ids = select_tasks(store, selection)
    if selection == ALL_TASKS:  # which includes those that are known only by their workload key
        task_ids = sorted(store.folders["programs"].sizes().keys() | task_ids)
    log = LogExport(store, runs)
    with replacing(path) as draft:
        rows = log.write(draft, task_ids, run_ids, progress)
        if not rows:
            raise TensorSetError(f"there is nothing to export: {_why_empty(store, task_ids)}")
        beside = log.write_tasks_beside(path)
    return Exported(str(path), "ansor", rows.total(), len(rows), {}, beside=list(map(str, beside)))


def output_path(store: Store, output: str | os.PathLike[str] | None, format: str) -> Path:
    """Where an export goes. It is an error if it cannot go there."""
    if format not in _DEFAULT_OUTPUTS:
        raise UsageError(f"there is no format called {format}. Use parquet or ansor.")
    path = Path(output or _DEFAULT_OUTPUTS[format]).expanduser()
    real = path.resolve()
    if real.exists() and not real.is_file():
        raise TensorSetError(f"{path} is not an ordinary file. Give -o the name of a file.")
    if not real.parent.is_dir():
        raise TensorSetError(f"the folder {path.parent} does not exist. Make it, or change -o.")
    tables = [folder.path.resolve() for folder in store.folders.values()]
    if real.parent in tables or real == store.marker.resolve():
        raise UsageError(f"{path} would become part of the dataset. Give -o another place.")
    return real if path.is_symlink() else path


def _counting(
    chunks: Iterable[pa.Table], rows: Counter[str], task_ids: Sequence[str], progress: Progress
) -> Iterator[pa.Table]:
    """`chunks`, whose rows are added up by task in `rows` as they pass."""
    for chunk in chunks:
        progress("tasks", bisect_left(task_ids, chunk["task_id"][0].as_py()), len(task_ids))
        for entry in chunk["task_id"].value_counts().to_pylist():
            rows[entry["values"]] += entry["counts"]
        yield chunk


def _why_empty(store: Store, task_ids: Sequence[str]) -> str:
    measured = store.folders["measurements"].sizes().keys()
    if not measured:
        return "no program has been measured. Run `tset measure` first."
    if measured.isdisjoint(select_tasks(store)):
        return "the tasks of the imported records are not known. `tset import` their task files."
    if measured.isdisjoint(task_ids):
        return "none of the selected tasks has been measured."
    return "no selected task has enough good records. See `tset status`, and --min-programs."
