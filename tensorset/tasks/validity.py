"""What makes a task safe to compile: above all, that every read stays inside its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tensorset.ir import expr as ir
from tensorset.ir.expr import Expr, FormulaError, Tensor
from tensorset.ir.index import Atom, Div, Index, Min, Mod, Var
from tensorset.ir.printing import show
from tensorset.ir.scalars import REDUCERS

MAX_ELEMENTS = 2**31 - 1  # of one tensor, so that device code can address it with 32 bits
MAX_ITERATIONS = 2**50  # of one stage


def check_task(tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if not outputs or len(set(outputs)) < len(outputs) or not all(t.formula for t in outputs):
        raise FormulaError("a task needs outputs that are computed, each listed once")
    for tensor in tensors:
        formula = tensor.formula
        extents = [axis.extent for axis in formula.all_axes] if formula else tensor.shape
        if min(extents, default=1) < 1:
            raise FormulaError(f"{tensor.name} has an axis of extent {min(extents)}")
        if tensor.size > MAX_ELEMENTS or prod(extents) > MAX_ITERATIONS:
            raise FormulaError(
                f"{tensor.name}{list(tensor.shape)} is too large: the limits are "
                f"{MAX_ELEMENTS:,} elements and 2^50 iterations. Use smaller sizes."
            )
        if formula is None:
            continue
        reduces = formula.reducer in REDUCERS and tensor.dtype != "bool"
        if (formula.reducer or formula.reduce_axes) and not (reduces and formula.reduce_axes):
            raise FormulaError(f"{tensor.name}: cannot reduce {tensor.dtype} by {formula.reducer}")
        if formula.body.dtype != tensor.dtype:
            raise FormulaError(f"{tensor.name} is {tensor.dtype}, but its formula is not")
        for leaf in ir.leaves(formula.body):
            if isinstance(leaf, Var) and leaf not in formula.all_axes:
                raise FormulaError(f"{tensor.name} uses {leaf}, which is not one of its axes")
        _check_reads(formula.body, [])


def _check_reads(expr: Expr, facts: list[Index]) -> None:
    """`facts` are the indices that enclosing "if"s have shown not to be negative."""
    for index in ir.indices_of(expr):
        if max(index.hi, -index.lo) > MAX_ELEMENTS:
            raise FormulaError(f"the index {index} does not fit in 32 bits")
        for leaf in index.leaves():
            if isinstance(leaf, ir.Lookup):
                _check_reads(leaf.value, facts)
    match expr:
        case ir.Load(tensor, indices):
            for index, extent in zip(indices, tensor.shape):
                if _least(index, facts) < 0 or -_least(-index, facts) >= extent:
                    raise FormulaError(
                        f"{show(expr)} can fall outside the shape {list(tensor.shape)}. "
                        'Guard the read with an "if", or clamp the index.'
                    )
        case ir.Op("if", (condition, first, second)):
            _check_reads(condition, facts)
            tests = [t for t in ir.conjuncts(condition) if isinstance(t, ir.IndexTest)]
            holds = [t.index for t in tests] + [-t.index for t in tests if t.relation == "=="]
            _check_reads(first, facts + holds)
            negatable = isinstance(condition, ir.IndexTest) and condition.relation == ">="
            _check_reads(second, [*facts, -1 - tests[0].index] if negatable else facts)
        case ir.Op(_, args):
            for arg in args:
                _check_reads(arg, facts)


def _least(index: Index, facts: list[Index]) -> int:
    """A lower bound of `index`."""
    if not facts:
        return index.lo
    by_terms = index.const + sum(_least_term(atom, c, facts) for atom, c in index.terms.items())
    return max(by_terms, *((index - fact).lo for fact in facts))


def _least_term(atom: Atom, coefficient: int, facts: list[Index]) -> int:
    lo = max(atom.lo, *((atom.index - fact).lo for fact in facts))
    hi = min(atom.hi, *((atom.index + fact).hi for fact in facts))
    if isinstance(atom, (Div, Mod, Min)):
        least, most = _least(atom.left, facts), -_least(-atom.left, facts)
        if isinstance(atom, Div):
            lo, hi = max(lo, least // atom.right.const), min(hi, most // atom.right.const)
        elif isinstance(atom, Min):
            lo = max(lo, min(least, _least(atom.right, facts)))
            hi = min(hi, most, -_least(-atom.right, facts))
    return coefficient * (lo if coefficient > 0 else hi)
