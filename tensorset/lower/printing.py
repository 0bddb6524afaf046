"""A loop program as text."""

from __future__ import annotations

from collections.abc import Iterator

from tensorset.ir.expr import Op
from tensorset.ir.printing import show
from tensorset.lower.program import (
    Allocate,
    AllReduce,
    Barrier,
    Block,
    For,
    If,
    Store,
    UnrollLimit,
)
from tensorset.schedule.state import BLOCKS, THREADS, Annotation

_LOOP_KINDS = {kind: kind.name.lower() for kind in Annotation} | {Annotation.SERIAL: "range"}
_LOOP_KINDS |= {kind: f"blockIdx.{axis}" for kind, axis in zip(BLOCKS, "xyz")}
_LOOP_KINDS |= {kind: f"threadIdx.{axis}" for kind, axis in zip(THREADS, "xyz")}


def show_block(block: Block) -> str:
    return "".join(f"{line}\n" for line in _lines(block, ""))


def _lines(block: Block, indent: str) -> Iterator[str]:
    for statement in block:
        match statement:
            case Store(target, Op(name, (_, operand))) if statement.accumulates:
                yield f"{indent}{show(target)} {name}= {show(operand)}"
            case Store(target, value):
                yield f"{indent}{show(target)} = {show(value)}"
            case For(var, kind, body):
                yield f"{indent}for {var} in {_LOOP_KINDS[kind]}({var.extent}):"
                yield from _lines(body, indent + "  ")
            case If(condition, body):
                yield f"{indent}if {show(condition)}:"
                yield from _lines(body, indent + "  ")
            case UnrollLimit(limit, body):
                yield f"{indent}with auto_unroll({limit}):"
                yield from _lines(body, indent + "  ")
            case Allocate(tensor, scope, box, _, body):
                sizes = [span.width + 1 for span in box]
                where = "" if scope == "global" else f" in {scope} memory"
                yield f"{indent}allocate {tensor.name}{sizes}{where}"
                yield from _lines(body, indent)
            case AllReduce(partial, operation, thread):
                yield f"{indent}{show(partial)} = all_reduce({operation}, over {thread})"
            case Barrier():
                yield f"{indent}barrier()"
