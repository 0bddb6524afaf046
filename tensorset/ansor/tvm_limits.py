"""Limits on one task of a task file. A small graph can stand for an enormous expression."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorset.ir import expr as ir
from tensorset.ir.expr import FormulaError
from tensorset.ir.index import Div, Index, Min, Mod

MAX_NODES = 20_000  # a shared one counted at each use; Winograd has about 1,000
MAX_NESTING = 200  # from an output down to an input; Winograd has about 60


class _Extent(NamedTuple):
    nodes: int
    levels: int


class Budget:
    """Counts the nodes that are read, and apart from that, those of the formulas that are made."""

    def __init__(self) -> None:
        self.read = self.made = self.depth = 0
        self._extents: dict[int, tuple[Any, _Extent]] = {}  # a value is kept so that its id is

    def enter(self, nodes: int = 1) -> None:
        self.read += nodes
        self.depth += 1
        _check(self.read, self.depth)

    def leave(self, value: Any) -> None:
        self.depth -= 1
        nodes, levels = self._extent(value)
        _check(self.made + nodes, levels)

    def keep(self, body: ir.Expr) -> None:
        self.made += self._extent(body).nodes

    def _extent(self, value: Any) -> _Extent:
        if id(value) not in self._extents:
            weight, parts = _parts(value)
            nodes = levels = 0
            for part in map(self._extent, parts):
                nodes, levels = nodes + part.nodes, max(levels, part.levels)
            self._extents[id(value)] = value, _Extent(1 + weight * nodes, 1 + levels)
        return self._extents[id(value)][1]


def _parts(value: Any) -> tuple[int, Any]:
    """What a value is made of, and how often that counts: indices are bounded from both sides."""
    match value:
        case Index():
            return 1, value.terms
        case ir.Op():
            return 1, value.args
        case ir.Expr():
            return 1, ir.indices_of(value)
        case ir.Lookup():
            return 2, (value.value,)
        case Div() | Mod() | Min():
            return 2, (value.left, value.right)
    return 1, ()


def _check(nodes: int, levels: int) -> None:
    if nodes > MAX_NODES or levels > MAX_NESTING:
        raise FormulaError(
            f"it is past the limits of {MAX_NODES:,} nodes and {MAX_NESTING} levels of nesting"
        )
