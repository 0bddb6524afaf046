"""Checking every file and every reference of a dataset."""

from tensorset.api.progress import Progress, silent
from tensorset.errors import TensorSetError
from tensorset.store.checks import Findings, check_files, check_rows
from tensorset.store.store import Store
from tensorset.tasks.task import Task


def verify(store: Store, *, progress: Progress = silent) -> Findings:
    """The dataset is sound if the result has no `problems`. Nothing is changed."""
    store.check_exists()
    findings = Findings()
    check_files(store, findings, progress)
    if not findings.damaged:
        check_rows(store, findings, progress)
        tasks = store.read("tasks", ["task_id", "flops", "definition"]).to_pylist()
        wrong = set()
        for done, row in enumerate(tasks):
            progress("definitions checked", done, len(tasks))
            if not _is_as_defined(**row):
                wrong.add(row["task_id"])
        findings.add_problem("Tasks have a definition that is damaged, or is not theirs", wrong)
    return findings


def _is_as_defined(task_id: str, flops: int, definition: str) -> bool:
    try:
        task = Task.from_definition(definition)
    except TensorSetError:
        return False
    return (task.id, task.flops) == (task_id, flops)
