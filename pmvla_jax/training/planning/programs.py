"""What one device does in a compiled program, counted from its text. Loops count as often as they run."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

_COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_KERNELS = ("fusion", "custom-call", "copy", "dot", "sort", "scatter", "convolution")
_SLICES = ("slice", "dynamic-slice", "gather")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.+?) ([a-z][\w\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEE = re.compile(r"\b(?:body|calls|to_apply)=%?([\w.\-]+)|branch_computations=\{(.*?)\}")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)')


@dataclasses.dataclass(frozen=True)
class _Array:
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    results: list[_Array]
    opcode: str
    sources: list[str]
    operands: list[list[_Array]]
    attributes: str


@dataclasses.dataclass(frozen=True)
class KernelCount:
    """The totals of one HLO instruction, over all of its launches."""

    name_stack: str = ""  # The JAX scopes that it came from.
    target: str = ""  # The library function, or else the instruction's name.
    shapes: str = ""  # Of its results.
    launches: int = 0
    matmul_flops: float = 0
    moved_bytes: float = 0


@dataclasses.dataclass(frozen=True)
class ProgramCounts:
    matmul_flops: float
    kernels: int
    moved_bytes: float  # What those kernels read and write.
    elementwise_bytes: float  # What those without a matmul read and write.
    collective_bytes: dict[str, float]  # By "type dtype": the size of the unsharded arrays.
    blocking_collective_bytes: float  # Of the collectives that overlap no computation.


def count_kernels(text: str) -> dict[str, KernelCount]:
    """Returns the counts of each kernel in the optimized HLO `text`, by instruction name."""
    computations, entry = _parse(text)
    kernels = {}
    for instruction, launches, is_fused in _walk(computations, entry, 1, False):
        if instruction.opcode not in _KERNELS or is_fused:
            continue
        name_stack = re.search('op_name="(.*?)"', instruction.attributes)
        target = re.search('custom_call_target="(.*?)"', instruction.attributes)
        callee = _CALLEE.search(instruction.attributes) if instruction.opcode == "fusion" else None
        operations = (
            [fused for fused, *_ in _walk(computations, callee[1], 1, True)] if callee else [instruction]
        )
        kernels[instruction.name] = KernelCount(
            name_stack=name_stack[1] if name_stack else "",
            target=target[1] if target else instruction.name,
            shapes=" ".join(f"{array.dtype}{list(array.shape)}" for array in instruction.results),
            launches=launches,
            matmul_flops=launches * sum(map(_count_matmul_flops, operations)),
            moved_bytes=launches * _moved_bytes(instruction, computations),
        )
    return kernels


def count_program(text: str) -> ProgramCounts:
    """Returns the totals of the optimized HLO `text`. A loop of data-dependent length counts once."""
    blocking_bytes = 0.0
    collectives = collections.defaultdict[str, float](float)
    for instruction, launches, _ in _walk(*_parse(text), 1, False):
        opcode = instruction.opcode.removesuffix("-start")
        if opcode in _COLLECTIVES:
            inputs = [array for operand in instruction.operands for array in operand]
            for array in instruction.results[-len(inputs) :] if opcode == "all-gather" else inputs:
                collectives[f"{opcode} {array.dtype}"] += launches * array.bytes
                blocking_bytes += launches * array.bytes * ('"is_sync":true' in instruction.attributes)
    kernels = count_kernels(text).values()
    return ProgramCounts(
        matmul_flops=sum(kernel.matmul_flops for kernel in kernels),
        kernels=sum(kernel.launches for kernel in kernels),
        moved_bytes=sum(kernel.moved_bytes for kernel in kernels),
        elementwise_bytes=sum(kernel.moved_bytes for kernel in kernels if not kernel.matmul_flops),
        collective_bytes=dict(sorted(collectives.items())),
        blocking_collective_bytes=blocking_bytes,
    )


def _count_matmul_flops(instruction: _Instruction) -> int:
    is_matmul = instruction.opcode == "dot" or "__cublas" in instruction.attributes
    if is_matmul and (contracted := _CONTRACTED.search(instruction.attributes)):
        left_shape = instruction.operands[0][0].shape
        contracted_size = math.prod(left_shape[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
        return 2 * contracted_size * math.prod(instruction.results[0].shape)
    if "__cudnn$fmha" in instruction.attributes:
        query_shape, key_shape = (instruction.operands[index][0].shape for index in (0, 1))
        # Two matmuls forward; backward, one of them again and four more.
        return (10 if "Backward" in instruction.attributes else 4) * math.prod(query_shape) * key_shape[1]
    return 0


def _moved_bytes(kernel: _Instruction, computations: dict[str, list[_Instruction]]) -> int:
    """A fusion that takes slices of an array, or overwrites one in place, moves only those slices."""
    written = sum(array.bytes for array in kernel.results if array.dtype != "s8")
    if kernel.opcode != "fusion" or not (callee := _CALLEE.search(kernel.attributes)):
        return written + sum(array.bytes for operand in kernel.operands for array in operand)
    inside, read = computations[callee[1]], 0
    for parameter in (step for step in inside if step.opcode == "parameter"):
        names, whole, sliced = {parameter.name}, parameter.results[0].bytes, 0
        for step in (step for step in inside if names.intersection(step.sources)):
            if step.opcode == "bitcast":
                names.add(step.name)
            elif step.opcode == "dynamic-update-slice" and step.sources[0] in names:
                written -= whole - step.operands[1][0].bytes
            else:
                sliced += step.results[0].bytes if step.opcode in _SLICES else whole
        read += min(sliced, whole)
    return read + max(written, 0)


def _parse(text: str) -> tuple[dict[str, list[_Instruction]], str]:
    computations: dict[str, list[_Instruction]] = {}
    results: dict[str, list[_Array]] = {}
    current = entry = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current, computations[header[2]] = header[2], []
            entry = current if header[1] else entry
        elif current and (match := _INSTRUCTION.match(line)):
            name, shapes, opcode, operands, attributes = match.groups("")
            results[name] = list(_arrays(shapes))
            sources = re.findall(r"%([\w.\-]+)", operands)
            inputs = [results.get(source, []) for source in sources]
            computations[current].append(
                _Instruction(name, results[name], opcode, sources, inputs, attributes)
            )
    return computations, entry


def _arrays(text: str) -> Iterator[_Array]:
    for dtype, bits, sides in _ARRAY.findall(text):
        shape = tuple(int(side) for side in sides.split(",") if side)
        yield _Array(dtype, shape, math.prod(shape) * int(bits or 8) // 8)


def _walk(
    computations: dict[str, list[_Instruction]], name: str, times: int, fused: bool
) -> Iterator[tuple[_Instruction, int, bool]]:
    for instruction in computations[name]:
        yield instruction, times, fused
        if instruction.opcode in ("while", "fusion", "call", "conditional", "async-start"):
            trips = _TRIPS.search(instruction.attributes)
            for single, branches in _CALLEE.findall(instruction.attributes):
                for callee in re.findall(r"[\w.\-]+", single or branches):
                    inside = fused or instruction.opcode == "fusion"
                    yield from _walk(computations, callee, times * int(trips[1] if trips else 1), inside)
