"""Task files of TenSet and of TVM's auto-scheduler: `*.task.pkl` and `all_tasks.pkl`."""

from __future__ import annotations

import gzip
import zlib
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import IO, Any, cast

from tensorset.ansor.pickles import Call, PickleError, read_pickle
from tensorset.ansor.tvm_compute import task_of
from tensorset.ansor.tvm_graph import Node
from tensorset.errors import TensorSetError
from tensorset.ir.expr import FormulaError
from tensorset.tasks.task import Task

MAX_TASKS = 40_000

_ALLOWED = (
    "tvm.runtime.object._new_object",
    "tvm.runtime.object.Object",
    "tvm.runtime.container.String",
    "tvm.ir.container.Array",
    "tvm.target.target.Target",
    "tvm.auto_scheduler.compute_dag.ComputeDAG",
    "tvm.auto_scheduler.search_task.SearchTask",
    "tvm.auto_scheduler.search_task.HardwareParams",
)
_HARDWARE_FIELDS = (
    "num_cores",
    "vector_unit_bytes",
    "cache_line_bytes",
    "max_shared_memory_per_block",
    "max_local_memory_per_block",
    "max_threads_per_block",
    "max_vthread_extent",
    "warp_size",
)
# What data of the wrong form raises on its way through the readers.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_RELAY = "holds a network in Relay, not its tasks. Import the .task.pkl files beside it."


@dataclass(frozen=True)
class ImportedTask:
    task: Task
    weight: int | None  # None in a bare list of tasks, which belongs to no network
    workload_key: str
    target: str
    hardware: tuple[int, ...]  # Ansor's eight numbers, in the order of a log
    layout_option: int


@dataclass(frozen=True)
class SkippedTask:
    """A task that is damaged or that we cannot represent."""

    position: int  # in its file, from 0
    reason: str


def read_task_file(path: str | PathLike[str]) -> list[ImportedTask | SkippedTask]:
    """An entry for each task of a file, plain or gzipped. A file that lists none gives none."""
    match _load(Path(path)):
        case tuple([str(), *_]):
            raise TensorSetError(f"{path} {_RELAY}")
        case [list(tasks), list(weights)] if len(tasks) == len(weights):
            pass
        case list(tasks) if all(isinstance(task, Call) for task in tasks):
            weights = [None] * len(tasks)
        case _:
            raise TensorSetError(f"{path} is a pickle, but not of Ansor's tasks and their weights.")
    if len(tasks) > MAX_TASKS:
        raise TensorSetError(f"{path} has more than {MAX_TASKS:,} tasks. Split it.")
    reader = _EntryReader()
    return [reader.entry(n, task, weight) for n, (task, weight) in enumerate(zip(tasks, weights))]


def _load(path: Path) -> Any:
    if path.name.lower().removesuffix(".gz").endswith(".relay.pkl"):
        raise TensorSetError(f"{path} {_RELAY}")
    try:
        with path.open("rb") as file:
            start = file.peek(2)[:2]
            if not start:
                raise TensorSetError(f"{path} is empty (0 bytes). Copy or download it again.")
            stream = gzip.GzipFile(fileobj=file) if start == b"\x1f\x8b" else file
            value = read_pickle(cast(IO[bytes], stream), _ALLOWED)
            stream.read(1)  # gzip compares its checksum on reaching the end
            return value
    except PickleError as error:
        raise TensorSetError(f"{path} {error}. Nothing in it was run or imported.") from error
    except (*_MALFORMED, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TensorSetError(f"{path} is damaged or cut short. Copy it again.") from error
    except OSError as error:
        raise TensorSetError(f"Cannot read {path}: {error.strerror}.") from error


class _EntryReader:
    """It converts each text once, however many tasks of the file share it."""

    def __init__(self) -> None:
        self.parsed = cache(_parsed)

    def entry(self, position: int, task: Any, weight: Any) -> ImportedTask | SkippedTask:
        try:
            state = task.state
            key = state["workload_key"]
            key = key.args[0] if isinstance(key, Call) else key
            option = state.get("layout_rewrite_option", 0)
            counted = weight is None or (type(weight) is int and 0 <= weight < 2**31)
            if not (counted and isinstance(key, str) and type(option) is int and 0 <= option <= 2):
                raise ValueError("a field has the wrong type")
            key.encode()  # a pickle can hold surrogates, which no file can store
            return ImportedTask(
                task=self.read(task_of, state["compute_dag"].state["tensors"]),
                weight=weight,
                workload_key=key,
                target=self.read(_target, state["target"].state["handle"]),
                hardware=self.read(_hardware, state["hardware_params"].state["handle"]),
                layout_option=option,
            )
        except FormulaError as error:
            return SkippedTask(position, str(error))
        except _MALFORMED:
            return SkippedTask(position, "its description is damaged")

    def read(self, convert: Any, text: Any) -> Any:
        if not isinstance(text, str):
            raise TypeError("a graph is not text")
        value = self.parsed(convert, text)
        if isinstance(value, Exception):
            raise value.with_traceback(None)
        return value


def _parsed(convert: Any, text: str) -> Any:
    """The result or the error, as a cache keeps only what is returned."""
    try:
        return convert(Node.root(text))
    except (FormulaError, *_MALFORMED) as error:
        return error.with_traceback(None)


def _target(node: Node) -> str:
    """The target as TVM prints it in a log."""
    kind = node["kind"]
    words = [kind["name"].text if kind.has("name") else kind.text]
    options = [("keys", node["keys"]), *sorted(node["attrs"].entries.items())]
    for name, option in options:
        if value := ",".join(map(_scalar, option.items if option.kind == "Array" else [option])):
            words.append(f"-{name}={value}")
    text = " ".join(words)
    if not text.isprintable():
        raise ValueError("a target is printable")
    return text


def _scalar(node: Node) -> str:
    if node.kind == "runtime.BoxBool":
        return str(int(node.text == "true"))
    text = node.literal("value") if node.kind == "IntImm" else node.text
    return f"'{text}'" if " " in text else text


def _hardware(node: Node) -> tuple[int, ...]:
    numbers = tuple(int(node.literal(name)) for name in _HARDWARE_FIELDS)
    if max(map(abs, numbers)) >= 2**31:
        raise ValueError("hardware parameters have 32 bits")
    return numbers
