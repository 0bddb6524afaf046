"""Deciding which loops run as vectors. Afterwards a VECTORIZE loop is one that truly does."""

from __future__ import annotations

from tensorset.ir import expr as ir
from tensorset.ir.expr import Expr, IndexTest, Op
from tensorset.ir.index import Index, Var, constant
from tensorset.lower.program import (
    Block,
    Compound,
    For,
    If,
    Statement,
    Store,
    expressions,
    map_own_expressions,
    statements,
    substitute,
    transform,
    with_body,
)
from tensorset.schedule.state import Annotation

MAX_LANES = 64  # a longer vector loop is cut into pieces; Ansor's own have at most 16
MIN_IMPLICIT_LANES = 4  # below this LLVM seldom finds that vectors pay


def settle_vector_loop(loop: Statement) -> Block:
    """As in TVM, a vector loop whose lanes would take different branches becomes serial."""
    if not isinstance(loop, For) or loop.kind != Annotation.VECTORIZE:
        return (loop,)
    lane = loop.var
    body = transform(loop.body, lambda s: (map_own_expressions(s, lambda e: _lift(e, lane)),))
    if not all(_allows_vectors(statement, lane) for statement in statements(body)):
        return (For(lane, Annotation.SERIAL, loop.body),)
    if lane.extent > MAX_LANES:
        return _in_vectors(For(lane, Annotation.SERIAL, body), MAX_LANES)
    return (For(lane, loop.kind, body),)


def vectorize_implicitly(block: Block, width: int) -> Block:
    """Do what LLVM's vectorizers do for TVM to the contiguous loops that a schedule leaves alone.

    `for j<20: c[j] += a * b[j]` with a `width` of 8 is two vectors of 8 and one of 4.
    """
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and statement.kind == Annotation.VECTORIZE:
            result.append(statement)
        elif isinstance(statement, For) and _is_contiguous(statement):
            result += _in_vectors(statement, width)
        elif isinstance(statement, Compound):
            result.append(with_body(statement, vectorize_implicitly(statement.body, width)))
        else:
            result.append(statement)
    return tuple(result)


def _is_contiguous(loop: For) -> bool:
    lane = loop.var
    if loop.kind > Annotation.UNROLL or lane.extent < MIN_IMPLICIT_LANES or len(loop.body) != 1:
        return False
    store = loop.body[0]
    if not isinstance(store, Store) or store.target.indices[0].terms.get(lane) != 1:
        return False
    for load in (store.target, *ir.loads(store.value)):
        rest = load.indices[0]
        if rest.terms.get(lane) == 1:
            rest -= lane.index
        if lane in rest.leaves():
            return False
    return _allows_vectors(store, lane)


def _in_vectors(loop: For, width: int) -> Block:
    var = loop.var
    if var.extent <= width:
        return (For(var, Annotation.VECTORIZE, loop.body),)

    def vector(start: Index, lanes: int) -> Block:
        lane = Var(f"{var.name}.lane", lanes)
        body = substitute(loop.body, {var: start + lane.index})
        return (For(lane, Annotation.VECTORIZE, body),) if lanes > 1 else body

    whole, left = divmod(var.extent, width)
    outer = Var(var.name, whole)
    main = vector(outer.index * width, width)
    if whole > 1:
        main = (For(outer, loop.kind, main),)
    return main + vector(constant(whole * width), left) if left else main


def _allows_vectors(statement: Statement, lane: Var) -> bool:
    if isinstance(statement, For):
        return statement.kind in (Annotation.SERIAL, Annotation.UNROLL)
    if not isinstance(statement, (If, Store)):
        return False
    conditions = [statement.condition] if isinstance(statement, If) else []
    for expr in expressions(statement):
        conditions += [n.args[0] for n in ir.walk(expr) if isinstance(n, Op) and n.name == "if"]
    return not any(lane in ir.leaves(condition) for condition in conditions)


def _lift(expr: Expr, lane: Var) -> Expr:
    """Drop `lane` from the tests that all lanes answer alike: `i * 4 + lane < 12` is `i < 3`."""
    if isinstance(expr, Op):
        return Op(expr.name, tuple([_lift(arg, lane) for arg in expr.args]), expr.dtype)
    if isinstance(expr, IndexTest) and expr.relation == ">=" and lane in expr.index.terms:
        coarse = expr.index // (lane.extent * abs(expr.index.terms[lane]))
        if lane not in coarse.leaves():
            return ir.at_least(coarse, 0)
    return expr
