"""Turning back into loops those that gain nothing more from being written out.

Compiling takes time in proportion to the code. Unrolling pays by keeping totals in registers and
by sharing loads, and both are over long before Ansor's limit of 512 statements.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from tensorset.ir import expr as ir
from tensorset.ir.expr import Op
from tensorset.ir.index import Atom, Var
from tensorset.ir.scalars import MATH_FUNCTIONS
from tensorset.lower.program import Block, Compound, For, Statement, Store, stores_in, with_body
from tensorset.schedule.state import Annotation

MAX_COST = 64  # of a loop that stays unrolled, in multiply-adds
MAX_TILE_COST = 128  # if it tells apart the totals that a loop round it adds to
_BRANCH_COST = 4
_OTHER_COST = 8  # of any other store, and of a math function


def roll_up(block: Block, keep: Container[Atom]) -> Block:
    """The loops of the variables in `keep` stay unrolled."""
    return _Roller(keep).block(block, ())[0]


@dataclass
class _Roller:
    keep: Container[Atom]

    def block(self, block: Block, outside: tuple[Var, ...]) -> tuple[Block, int | None]:
        """The result and its cost, or None for that if it holds a loop.

        `outside` are the variables of the nearest loop round it, and of unrolled ones in between.
        """
        results = [self.statement(statement, outside) for statement in block]
        costs = [cost for _, cost in results if cost is not None]
        return tuple([s for s, _ in results]), sum(costs) if len(costs) == len(block) else None

    def statement(self, old: Statement, outside: tuple[Var, ...]) -> tuple[Statement, int | None]:
        if not isinstance(old, Compound):
            return old, _cost(old) if isinstance(old, Store) else 1
        if not isinstance(old, For) or old.kind == Annotation.VECTORIZE:
            body, cost = self.block(old.body, outside if isinstance(old, For) else ())
            return with_body(old, body), cost
        if old.kind != Annotation.UNROLL:
            return with_body(old, self.block(old.body, (old.var,))[0]), None
        body, cost = self.block(old.body, (*outside, old.var))
        cost = None if cost is None else cost * old.var.extent
        limit = MAX_TILE_COST if _is_tile(old, outside) else MAX_COST
        if old.var in self.keep or (cost is not None and cost <= limit):
            return with_body(old, body), cost
        return For(old.var, Annotation.SERIAL, body), None


def _is_tile(loop: For, outside: tuple[Var, ...]) -> bool:
    stores = [store for store, _ in stores_in(loop.body)]
    if len(stores) != 1 or not stores[0].accumulates:
        return False
    spatial = ir.leaves(stores[0].target)
    return loop.var in spatial and not spatial.issuperset(outside)


def _cost(store: Store) -> int:
    names = [node.name for node in ir.walk(store.value) if type(node) is Op]
    calls = sum(name in MATH_FUNCTIONS for name in names)
    # Unrolling lets branches share their conditions, or know them.
    own = _BRANCH_COST if "if" in names else 1 if store.accumulates else _OTHER_COST
    return own + _OTHER_COST * calls
