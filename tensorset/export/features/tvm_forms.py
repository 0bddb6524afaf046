"""How TVM's simplifier writes a store, where that differs from ours and shows in a feature."""

from __future__ import annotations

from collections.abc import Sequence

from tensorset.ir import expr as ir
from tensorset.ir.expr import Expr, IndexTest, Load, Op
from tensorset.ir.index import Atom, Div, Index, Min, Mod, Span
from tensorset.lower.program import Store


def left_operand(atom: Div | Mod | Min) -> Index:
    """As TVM has it: `(x * 32 + y) % 11` is `(x * 10 + y) % 11` there."""
    left, modulus = atom.left, atom.right.const
    if type(atom) is not Mod or max(left.terms.values()) < modulus:
        return left
    return Index({term: c % modulus for term, c in left.terms.items()}, left.const)


def rejoined(load: Load) -> Load:
    """With `x // n * n + x % n` written `x`."""
    for index in load.indices:
        for atom in index.terms:
            # `joined` is slow, and can only succeed if the index has the next digit up as well.
            if type(atom) is Mod and _unit(atom) * atom.right.const in map(_unit, index.terms):
                return Load(load.tensor, tuple([i.joined() for i in load.indices]), load.dtype)
    return load


def _unit(atom: Atom | None) -> int:
    """The n of `x // n` or of `x // n % m`, or else 1."""
    if type(atom) is Mod:
        atom = atom.left.as_atom()
    return atom.right.const if type(atom) is Div else 1


def under_guard(store: Store, box: Sequence[Span]) -> Store:
    """A store that not all iterations do. `box` is the target's allocation; an output has none."""
    target, value = store.target, store.value
    if target.indices and target.tensor.shape[0] == 1 and target.indices[0].terms:
        value = _with_first_index(value, target.indices)
    if type(value) is Op and value.name == "if":
        slack = [span.high - index for span, index in zip(box, target.indices)]
        value = _without_implied_tests(value, [room for room in slack if room.lo < 0])
    return Store(target, value)


def _with_first_index(value: Expr, indices: Sequence[Index]) -> Expr:
    """TVM has `if t < 1: y[t, k] = x[t, k]` where we have `x[0, k]`."""

    def read(load: Load) -> Load:
        if len(load.indices) != len(indices) or load.tensor.shape[0] != 1:
            return load
        return load.tensor[indices[0], *load.indices[1:]]

    return ir.rewrite(value, {}, read)


def _without_implied_tests(choice: Op, known: Sequence[Index]) -> Expr:
    """Drop the tests of a padded read that hold wherever none of `known` is negative."""

    def implied(test: Expr) -> bool:
        if type(test) is not IndexTest or test.relation != ">=":
            return False
        return any((test.index - room).lo >= 0 for room in known)

    condition, first, second = choice.args
    kept = [test for test in ir.conjuncts(condition) if not implied(test)]
    return ir.op("if", ir.all_of(*kept), first, second)
