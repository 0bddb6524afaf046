"""The GPU kernels that measuring needs for itself. Every parameter has 64 bits.

hold(cycles)                       keeps the stream busy for that long, and no longer
fill_TYPE(output, count, bits)     sets every element
check_TYPE(output, count, values, tolerances, step, verdict)
                                   sets `verdict` to 1 if an element may be wrong
"""

from __future__ import annotations

from tensorset.codegen.expressions import STORED_TYPES
from tensorset.ir.scalars import DTYPE_BYTES

BLOCK = 256  # the threads of a block of `fill` and `check`, which take any number of blocks

_GLOBAL = "ptr addrspace(1)"
_REGISTER = "@llvm.nvvm.read.ptx.sreg"
_DECLARATIONS = f"""\
declare i64 {_REGISTER}.clock64()
declare i32 {_REGISTER}.tid.x()
declare i32 {_REGISTER}.ctaid.x()
declare i32 {_REGISTER}.nctaid.x()
declare float @llvm.fabs.f32(float)"""

# The comparison is unsigned, so a clock that steps back ends the wait too.
_HOLD = f"""\
define ptx_kernel void @hold(i64 %cycles) nounwind {{
entry:
  %began = call i64 {_REGISTER}.clock64()
  br label %wait
wait:
  %now = call i64 {_REGISTER}.clock64()
  %spent = sub i64 %now, %began
  %more = icmp ult i64 %spent, %cycles
  br i1 %more, label %wait, label %done
done:
  ret void
}}"""

# `Expected`'s rule. `step` is 0 where one tolerance stands for all.
_FLOAT_IS_RIGHT = f"""\
  %place = mul i64 %i, %step
  %tolerance.at = getelementptr float, {_GLOBAL} %tolerances, i64 %place
  %tolerance = load float, {_GLOBAL} %tolerance.at, align 4
  %difference = fsub float %got, %value
  %distance = call float @llvm.fabs.f32(float %difference)
  %near = fcmp ole float %distance, %tolerance
  %equal = fcmp oeq float %got, %value
  %free = fcmp oeq float %tolerance, 0x7FF0000000000000
  %got.nan = fcmp uno float %got, 0.0
  %value.nan = fcmp uno float %value, 0.0
  %both.nan = and i1 %got.nan, %value.nan
  %close = or i1 %near, %equal
  %excused = or i1 %free, %both.nan
  %right = or i1 %close, %excused"""


def service_kernels() -> dict[str, str]:
    kernels = {"declarations": _DECLARATIONS, "hold": _HOLD}
    for dtype in STORED_TYPES:
        kernels |= {f"fill_{dtype}": _fill(dtype), f"check_{dtype}": _check(dtype)}
    return kernels


def _fill(dtype: str) -> str:
    size = DTYPE_BYTES[dtype]
    word = f"i{8 * size}"
    narrowing = "bitcast" if size == 8 else "trunc"
    body = f"""\
  %word = {narrowing} i64 %bits to {word}
  %at = getelementptr {word}, {_GLOBAL} %output, i64 %i
  store {word} %word, {_GLOBAL} %at, align {size}"""
    return _for_each_element(f"fill_{dtype}", "i64 %bits", body)


def _check(dtype: str) -> str:
    """An integer that is not exactly its value is left for the host to judge."""
    kind, size = STORED_TYPES[dtype], DTYPE_BYTES[dtype]
    is_right = _FLOAT_IS_RIGHT if kind == "float" else f"  %right = icmp eq {kind} %got, %value"
    body = f"""\
  %got.at = getelementptr {kind}, {_GLOBAL} %output, i64 %i
  %got = load {kind}, {_GLOBAL} %got.at, align {size}
  %value.at = getelementptr {kind}, {_GLOBAL} %values, i64 %i
  %value = load {kind}, {_GLOBAL} %value.at, align {size}
{is_right}
  br i1 %right, label %passed, label %wrong
wrong:
  store i32 1, {_GLOBAL} %verdict, align 4
  br label %passed
passed:"""
    parameters = f"{_GLOBAL} %values, {_GLOBAL} %tolerances, i64 %step, {_GLOBAL} %verdict"
    return _for_each_element(f"check_{dtype}", parameters, body)


def _for_each_element(name: str, parameters: str, body: str) -> str:
    return f"""\
define ptx_kernel void @{name}({_GLOBAL} %output, i64 %count, {parameters}) nounwind {{
entry:
  %thread = call i32 {_REGISTER}.tid.x()
  %block = call i32 {_REGISTER}.ctaid.x()
  %blocks = call i32 {_REGISTER}.nctaid.x()
  %before = mul i32 %block, {BLOCK}
  %mine = add i32 %before, %thread
  %threads = mul i32 %blocks, {BLOCK}
  %first = zext i32 %mine to i64
  %stride = zext i32 %threads to i64
  br label %test
test:
  %i = phi i64 [%first, %entry], [%next, %advance]
  %inside = icmp ult i64 %i, %count
  br i1 %inside, label %element, label %done
element:
{body}
  br label %advance
advance:
  %next = add i64 %i, %stride
  br label %test
done:
  ret void
}}"""
