"""A module of GPU kernels as functions of the host.

A pointer becomes an offset into the one region that it derives from, so an access that strays
into another buffer is caught too. `void NAME(ptr arguments)` takes the kernel's own arguments,
with a region for each pointer, and then the regions of its shared and local arrays.
"""

import re
from functools import cache
from typing import NamedTuple

import llvmlite.binding as binding

from gpu_emulator import runtime
from tensorset.codegen import llvm, processors

_BYTES = {"i8": 1, "i32": 4, "float": 4, "i64": 8}
_TYPE = r"(<(\d+) x (\w+)>|\w+)"
_ARRAY = r"\[(\d+) x (\w+)\]"
_KERNEL = re.compile(r"^define ptx_kernel void @(\w+)\((.*)\) nounwind(.*)\{\n((?:.*\n)*?)\}", re.M)
_SHARED = re.compile(rf"^(@\w+) = internal global {_ARRAY} undef, align (\d+)", re.M)
_LOCAL = re.compile(rf"(%\S+) = alloca {_ARRAY}, align (\d+)")
_STEP = re.compile(r"(%\S+) = getelementptr \w+, ptr ([^,]+),.*")
_LOAD = re.compile(rf"(%\S+) = load {_TYPE}, ptr ([^,]+), align (\d+)")
_STORE = re.compile(rf"store {_TYPE} (.+), ptr ([^,]+), align (\d+)")
_REGISTER = re.compile(r"(%\S+) = call i\d+ @llvm.nvvm.read.ptx.sreg.([\w.]+)\(\)")
_SHUFFLE = re.compile(
    r"(%\S+) = call (\w+) @llvm.nvvm.shfl.sync.bfly.\w+\(i32 -1, (.+), i32 (\d+), i32 31\)"
)
_BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"


class Array(NamedTuple):
    name: str
    scope: str
    bytes: int
    alignment: int


class Function(NamedTuple):
    library: llvm.Library
    name: str
    parameters: list[str]  # "number", "read" or "write"
    names: list[str]  # of the parameters
    arrays: list[Array]
    units: dict[str, int]  # the bytes of an element, for each region that is accessed
    max_block: tuple[int, ...] | None


def translate(text):
    """The module's kernels by name."""
    text = re.sub(r" addrspace\(\d\)", "", text)
    shared = {match[1]: _array(match, "shared") for match in _SHARED.finditer(text)}
    kernels = [_Kernel(match, shared) for match in _KERNEL.finditer(text)]
    declared = [line for line in re.findall(r"^declare .*", text, re.M) if "nvvm" not in line]
    with binding.parse_assembly(
        "\n".join([*declared, *(kernel.text for kernel in kernels)]), binding.create_context()
    ) as module:
        module.verify()
        code = _quick_compiler().emit_object(module)
    library = llvm.Library(code, *(kernel.name for kernel in kernels))
    return {
        k.name: Function(library, k.name, k.parameters, k.names, k.arrays, k.units, k.max_block)
        for k in kernels
    }


@cache
def _quick_compiler():
    llvm.initialize()
    triple, cpu, features = processors.host().machine
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=0, reloc="pic", codemodel="small"
    )


def _array(match, scope):
    name, count, element, alignment = match.groups()
    return Array(name, scope, int(count) * _BYTES[element], int(alignment))


def _symbol(name, offset=0):
    return f"inttoptr (i64 {runtime.library().address(name) + offset} to ptr)"


class _Kernel:
    def __init__(self, match, shared):
        self.name, header, attributes, body = match.groups()
        bounds = re.search(r'"nvvm.maxntid"="([\d,]+)"', attributes)
        self.max_block = tuple(map(int, bounds[1].split(","))) if bounds else None
        declared = [parameter.split() for parameter in header.split(", ")]
        self.names = [words[-1] for words in declared]
        self.parameters = [
            "number" if words[0] == "i64" else "read" if "readonly" in words else "write"
            for words in declared
        ]
        self.arrays = [array for name, array in shared.items() if re.search(rf"{name}\b", body)]
        self.arrays += [_array(match, "local") for match in _LOCAL.finditer(body)]
        self.units, self.roots, self.sites = {}, {}, 0

        lines = ["entry:"]
        kinds = [*self.parameters, *("write" for _ in self.arrays)]
        for number, name in enumerate([*self.names, *(array.name for array in self.arrays)]):
            own = name.replace("@", "%")
            lines.append(f"{own}.slot = getelementptr i64, ptr %arguments, i64 {number}")
            if kinds[number] == "number":
                lines.append(f"{own} = load i64, ptr {own}.slot")
            else:
                lines += [f"{own}.region = load ptr, ptr {own}.slot"]
                lines += [f"{own} = inttoptr i64 0 to ptr"]
                self.roots[own] = name
        body = re.sub(r"@(\w+_shared\d+)", r"%\1", body.removeprefix("entry:\n"))
        lines += [self.instruction(line.strip()) for line in body.splitlines()]
        self.text = f"define void @{self.name}(ptr %arguments) {{\n" + "\n".join(lines) + "\n}"

    def instruction(self, line):
        self.sites += 1
        site = f"%site{self.sites}"
        if match := _STEP.fullmatch(line):
            self.roots[match[1]] = self.roots[match[2]]
        elif match := _LOAD.fullmatch(line):
            access = self.access(site, *match.groups()[1:], "false")
            return f"{access}\n{match[1]} = load {match[2]}, ptr {site}, align 1"
        elif match := _STORE.fullmatch(line):
            kind, lanes, element, value, pointer, alignment = match.groups()
            access = self.access(site, kind, lanes, element, pointer, alignment, "true")
            return f"store {kind} {value}, ptr {_symbol('stored')}, align 1\n{access}"
        elif _LOCAL.fullmatch(line):
            return ""
        elif match := _REGISTER.fullmatch(line):
            if match[2] == "clock64":
                return f"{match[1]} = call i64 {_symbol('clock')}()"
            field = _symbol("state", 8 * runtime.STATE.index(match[2]))
            return f"{match[1]} = load i32, ptr {field}"
        elif line == _BARRIER:
            return f"call void {_symbol('wait')}(i64 {self.sites})"
        elif match := _SHUFFLE.fullmatch(line):
            result, kind, value, distance = match.groups()
            arguments = f"i64 {-self.sites}, i32 {site}, i64 {distance}"
            return (
                f"{site} = bitcast {value} to i32\n"
                f"{site}.other = call i32 {_symbol('shuffle')}({arguments})\n"
                f"{result} = bitcast i32 {site}.other to {kind}"
            )
        elif re.search(r"\b(load|store|alloca|ptr|nvvm)\b(?![.\w]* =)", line):
            raise NotImplementedError(f"the emulator would not check: {line}")
        return line

    def access(self, site, kind, lanes, element, pointer, alignment, writes):
        root = self.roots[pointer]
        unit = self.units[root] = _BYTES[element or kind]
        region = f"{root.replace('@', '%')}.region"
        how = f"i64 {unit}, i64 {lanes or 1}, i64 {alignment}, i1 {writes}"
        return f"{site} = call ptr {_symbol('access')}(ptr {region}, ptr {pointer}, {how})"
