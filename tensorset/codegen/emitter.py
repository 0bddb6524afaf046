"""Statements as LLVM instructions. The CPU and the GPU each add what only they have."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tensorset.codegen.builder import Builder, Value
from tensorset.codegen.expressions import BUFFER_ALIGNMENT, STORED_TYPES, Dialect, Expressions
from tensorset.ir import expr as ir
from tensorset.ir.expr import Op
from tensorset.ir.index import Var
from tensorset.lower.program import Allocate, Block, For, If, Statement, Store, statements
from tensorset.schedule.state import Annotation

_PLAIN_LOOPS = (Annotation.SERIAL, Annotation.UNROLL, Annotation.VECTORIZE)

Key = tuple[int | None, ...]


class Emitter(ABC):
    """Writes one function from a block that `lower.passes` has prepared."""

    def __init__(self, globals_: dict[str, str], dialect: Dialect) -> None:
        self.b = Builder(globals_, dialect.inline_math)
        self.x = Expressions(self.b, dialect)
        # While a reduction's totals are in registers: the loops that tell them apart, and each
        # total by its store and those loops' values.
        self._tile: Sequence[Var] = ()
        self._totals: dict[Key, Value] = {}

    @abstractmethod
    def allocate(self, allocation: Allocate) -> Value:
        """The buffer's address."""

    @abstractmethod
    def special(self, statement: Statement) -> None:
        """A parallel or bound loop, or a statement that only this target has."""

    def on_stack(self, allocation: Allocate) -> Value:
        array = f"[{allocation.elements} x {STORED_TYPES[allocation.tensor.dtype]}]"
        name = self.b.name()
        self.b.root.lines.insert(0, f"  {name} = alloca {array}, align {BUFFER_ALIGNMENT}")
        return self.b.given(name, "ptr")

    def block(self, block: Block) -> None:
        for statement in block:
            if type(statement) is Store:
                self._store(statement)
            elif type(statement) is For and statement.kind in _PLAIN_LOOPS:
                if self._totals or not self._reduce_in_registers(statement):
                    self._loop(statement)
            elif type(statement) is If:
                self._guard(statement)
            elif type(statement) is Allocate:
                self.x.buffers[statement.tensor] = self.allocate(statement)
                self.block(statement.body)
                del self.x.buffers[statement.tensor]
            else:
                self.special(statement)

    def rolled_loop(self, loop: For, first: Value, stop: Value) -> None:
        written = dict.fromkeys(s.target.tensor for s in statements(loop.body) if type(s) is Store)

        def body(i: Value, totals: list[Value]) -> list[Value]:
            self.x.rolled[loop.var] = i
            if first.known == 0 and self.x.dialect.step_pointers:
                self.x.counters.add(i)
            self._totals = dict(zip(self._totals, totals))
            for tensor in written:
                self.x.forget(tensor)
            self.block(loop.body)
            del self.x.rolled[loop.var]
            return list(self._totals.values())

        totals = self.b.loop(first, stop, written, list(self._totals.values()), body)
        self._totals = dict(zip(self._totals, totals))

    def _loop(self, loop: For) -> None:
        if loop.kind == Annotation.SERIAL:
            first, stop = (self.b.constant(n, self.x.index_type) for n in (0, loop.var.extent))
            self.rolled_loop(loop, first, stop)
        else:
            for _ in self._copies(loop):
                self.block(loop.body)

    def _copies(self, loop: For) -> Iterator[None]:
        """Take an unrolled loop through its values, or a vector loop through its one turn."""
        vector = loop.kind == Annotation.VECTORIZE
        if vector:
            self.x.lane = loop.var
        for value in range(1 if vector else loop.var.extent):
            self.x.unrolled[loop.var] = value
            yield
        del self.x.unrolled[loop.var]
        if vector:
            self.x.lane = None

    def _guard(self, guard: If) -> None:
        condition = self.x.value(guard.condition)
        if condition.known is None:
            self.b.branch(condition, lambda: self.block(guard.body))
        elif condition.known:
            self.block(guard.body)

    def _store(self, store: Store) -> None:
        if not self._totals:
            self.x.store(store.target, self.x.value(store.value))
            return
        assert isinstance(store.value, Op)
        key = id(store), *map(self.x.unrolled.get, self._tile)
        total = self.x.combine(store.value, self._totals[key])
        self._totals[key] = self.b.spread(total, self.x.lanes)

    def _reduce_in_registers(self, loop: For) -> bool:
        """If `loop` only adds to a fixed set of totals, emit it with those in registers."""
        inside = list(statements((loop,)))
        stores = [s for s in inside if type(s) is Store and s.accumulates]
        loops = [s for s in inside if type(s) is For and s.kind in _PLAIN_LOOPS]
        if len(stores) + len(loops) < len(inside) or len({s.target.tensor for s in stores}) != 1:
            return False
        spatial = set().union(*(ir.leaves(store.target) for store in stores))
        if loop.var in spatial or any(
            s.kind == Annotation.SERIAL and s.var in spatial for s in loops
        ):
            return False

        self._tile = list(dict.fromkeys(s.var for s in loops if s.var in spatial))

        def places(block: Block) -> Iterator[tuple[Store, Key]]:
            for statement in block:
                if isinstance(statement, Store):
                    yield statement, (id(statement), *map(self.x.unrolled.get, self._tile))
                elif isinstance(statement, For):
                    for _ in self._copies(statement) if statement.var in spatial else [None]:
                        yield from places(statement.body)

        self._totals = {key: self.x.load(store.target) for store, key in places(loop.body)}
        self._loop(loop)
        for store, key in places(loop.body):
            self.x.store(store.target, self._totals.pop(key))
        return True
