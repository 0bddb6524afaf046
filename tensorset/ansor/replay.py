"""What TVM needs beside a log, which names its tasks without defining them."""

from __future__ import annotations

import json
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from tensorset.store.files import replacing
from tensorset.tasks.task import Task

MODULE_NAME = "tensorset_replay.py"


def workload_key(task: Task) -> str:
    """The key of a task that has none from TVM. As in TenSet, it is a name and then every size."""
    sizes = [extent for tensor in (*task.inputs, *task.outputs) for extent in tensor.shape]
    return json.dumps([f"tensorset_{task.id}", *sizes])


def write_replay_files(log: Path, tasks: Iterable[tuple[str, Task]]) -> list[Path]:
    """Write beside `log` its tasks, given with their keys, and the module that registers them."""
    definitions, module = log.with_name(f"{log.name}.tasks"), log.with_name(MODULE_NAME)
    with replacing(definitions) as draft, draft.open("w", encoding="utf-8") as file:
        for key, task in tasks:
            file.write(f'{{"workload_key":{json.dumps(key)},"definition":{task.definition}}}\n')
    with replacing(module) as draft:
        draft.write_bytes(resources.files("tensorset.ansor").joinpath(MODULE_NAME).read_bytes())
    return [definitions, module]
