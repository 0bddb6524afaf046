"""What LLVM's O3 goes on to do to a TVM kernel, decided here on the loop program.

A label is the time of a schedule *after* that optimiser, which unrolls, vectorizes and hoists
beyond what the schedule asks. Running it would take ten times as long as the rest of compiling,
so these passes make its few decisions that matter. `benchmarks/measuring.py` shows how well.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from tensorset.ir import expr as ir
from tensorset.ir.expr import Load, Op
from tensorset.ir.index import Var
from tensorset.ir.scalars import MATH_FUNCTIONS
from tensorset.lower.program import (
    Allocate,
    Block,
    Compound,
    For,
    Statement,
    Store,
    statements,
    stores_in,
    uses,
    with_body,
)
from tensorset.lower.vectors import allows_vectors, in_vectors
from tensorset.schedule.state import Annotation

UNROLL_THRESHOLD = 300  # LLVM's, in instructions
EARLY_UNROLL_STORES = 36  # what that comes to before LLVM has removed repeated loads
MIN_GATHERED_LANES = 4
MAX_STACK_BYTES = 1024  # TVM puts a larger buffer on the heap, where LLVM cannot see through it

_SERIAL, _UNROLL, _VECTORIZE = Annotation.SERIAL, Annotation.UNROLL, Annotation.VECTORIZE


def optimize(block: Block, width: int) -> Block:
    """Hoist, vectorize to `width` lanes and unroll, as LLVM does at its first look at each loop."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Compound):
            is_vector = isinstance(statement, For) and statement.kind == _VECTORIZE
            statement = with_body(statement, optimize(statement.body, 1 if is_vector else width))
        result += _optimize_loop(statement, width)
    return tuple(result)


def _optimize_loop(loop: Statement, width: int) -> Block:
    if not isinstance(loop, For) or loop.kind not in (_SERIAL, _UNROLL):
        return (loop,)
    if hoisted := _hoist_stage(loop, partial(_optimize_loop, width=width)):
        return hoisted
    if _has_rolled_loop(loop.body):
        return (loop,)
    if width > 1 and _is_worth_vectors(loop):
        return in_vectors(loop, width)
    stores = sum(_copies(around) for _, around in stores_in(loop.body)) * loop.var.extent
    return (For(loop.var, _UNROLL, loop.body) if stores <= EARLY_UNROLL_STORES else loop,)


def revisit_loop(loop: Statement) -> Block:
    """LLVM's second look, which comes too late for the result to be vectorized."""
    if isinstance(loop, For) and loop.kind in (_SERIAL, _UNROLL):
        return _hoist_stage(loop, revisit_loop) or unroll_small_loop(loop)
    return (loop,)


def unroll_small_loop(loop: Statement) -> Block:
    if not isinstance(loop, For) or loop.kind != _SERIAL or _has_rolled_loop(loop.body):
        return (loop,)
    size = loop.var.extent * sum(_size(s, around, loop.var) for s, around in stores_in(loop.body))
    return (For(loop.var, _UNROLL, loop.body) if size <= UNROLL_THRESHOLD else loop,)


def _hoist_stage(loop: For, then: Callable[[For], Block]) -> Block | None:
    """Take a small, fully unrolled stage out of a loop whose every turn would compute it alike."""
    allocation = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(allocation, Allocate) or allocation.nbytes > MAX_STACK_BYTES:
        return None
    body, end = allocation.body, 0
    for number, statement in enumerate(body, 1):
        if any(store.target.tensor is allocation.tensor for store, _ in stores_in((statement,))):
            end = number
    stage = body[:end]
    if _has_rolled_loop(stage) or any(uses(each, loop.var) for each in statements(stage)):
        return None
    rest = then(For(loop.var, loop.kind, body[end:]))
    return (with_body(allocation, stage + rest),)


def _is_worth_vectors(loop: For) -> bool:
    """Whether the loop's stores are contiguous, and gathering its loads would pay."""
    lane = loop.var
    if not all(allows_vectors(statement, lane) for statement in statements(loop.body)):
        return False
    for store, around in stores_in(loop.body):
        if _stride(store.target, lane) != 1 or not MATH_FUNCTIONS.isdisjoint(_operations(store)):
            return False
        for load in ir.loads(store.value):
            stride, moved_by = _stride(load, lane), ir.leaves(load)
            if stride in (0, 1):
                continue
            if stride is None or not store.accumulates or lane.extent < MIN_GATHERED_LANES:
                return False
            # Written-out code is left to the SLP vectorizer, which gathers only what is reused.
            reuses = _copies([s for s in around if type(s) is For and s.var not in moved_by])
            if loop.kind == _UNROLL and reuses == 1:
                return False
    return True


def _size(store: Store, around: Sequence[Compound], var: Var) -> int:
    """About how many instructions `store` takes in one turn of `var`'s loop.

    An access that the loop does not move is hoisted from it, and equal accesses are one.
    """
    operations = _operations(store)
    fused = store.accumulates and "*" in operations
    size = _copies(around) * (len(operations) - fused + 6 * operations.count("if"))
    loops = [statement for statement in around if type(statement) is For]
    for access in (store.target, *ir.loads(store.value)):
        moved_by = ir.leaves(access)
        if var in moved_by:
            cost = 2  # with its address
            for lane in (loop.var for loop in loops if loop.kind == _VECTORIZE):
                stride = _stride(access, lane)
                cost += 0 if stride == 1 else 2 if stride == 0 else lane.extent
            size += cost * _copies([loop for loop in loops if loop.var in moved_by])
    return size


def _has_rolled_loop(block: Block) -> bool:
    return any(
        type(s) is For and s.kind in (_SERIAL, Annotation.PARALLEL) for s in statements(block)
    )


def _copies(around: Sequence[Compound]) -> int:
    return prod(s.var.extent for s in around if type(s) is For and s.kind == _UNROLL)


def _operations(store: Store) -> list[str]:
    return [node.name for node in ir.walk(store.value) if type(node) is Op]


def _stride(load: Load, var: Var) -> int | None:
    index = load.indices[0]
    if any(atom is not var and var in atom.leaves() for atom in index.terms):
        return None
    return index.terms.get(var, 0)
