"""Reads what a GPU program would cost off its optimised HLO."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*)")
_SHAPE = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=%([\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_CONTRACTED = re.compile(r'lhs_contracting_dims={([\d,]*)}|"lhs_contracting_dimensions":\[(.*?)\]')
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")


class Shape(NamedTuple):
    """An array's type, such as `bf16[8,128]`."""

    dtype: str
    bytes: float
    sizes: list[int]


def shapes_of(type_: str) -> list[Shape]:
    """Those of an array, or of the arrays in a tuple."""
    shapes = []
    for kind, bits, listed in _SHAPE.findall(type_):
        sizes = [int(size) for size in listed.split(",") if size]
        shapes.append(Shape(kind + bits, int(bits or 8) / 8 * math.prod(sizes), sizes))
    return shapes


class Instruction(NamedTuple):
    """One line of HLO: `%name = type opcode(rest`."""

    name: str
    type: str
    opcode: str
    rest: str

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in shapes_of(self.type))

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition(")")[0])

    @property
    def called(self) -> list[str]:
        """The computations that it runs. A conditional's are in the order of their index."""
        branches = re.search(r"branch_computations={(.*?)}", self.rest)
        return _NAME.findall(branches[1]) if branches else _CALLED.findall(self.rest)[::-1]

    @property
    def trips(self) -> int | None:
        found = re.search(r'"known_trip_count":{"n":"(\d+)"', self.rest)
        return int(found[1]) if found else None

    def operations(self, computation: "Computation") -> float:
        """Of a `dot` or a call of cuBLAS: twice the result's size times the contracted length."""
        contracted = _CONTRACTED.search(self.rest)
        if not contracted or self.opcode not in ("dot", "custom-call"):
            return 0
        left = shapes_of(computation[self.operands[0]].type)[0].sizes
        axes = re.findall(r"\d+", contracted[1] or contracted[2] or "")
        return 2 * math.prod([*(left[int(axis)] for axis in axes), *shapes_of(self.type)[0].sizes])


Computation = dict[str, Instruction]


class Program:
    """A compiled program. A loop counts once a turn, and a conditional as its costliest branch."""

    def __init__(self, compiled: Any) -> None:
        self.text: str = compiled.as_text()
        self.temporary_mb: float = compiled.memory_analysis().temp_size_in_bytes / 1e6
        self.arguments_mb: float = compiled.memory_analysis().argument_size_in_bytes / 1e6
        self.computations: dict[str, Computation] = {}
        for line in self.text.splitlines():
            if header := re.match(r"(ENTRY )?%([\w.-]+) .*{$", line):
                own = self.computations["ENTRY" if header[1] else header[2]] = {}
            elif self.computations and (found := _INSTRUCTION.match(line)):
                own[found[1]] = Instruction(*found.groups())

    @property
    def waits(self) -> int:
        """Conditionals and loops of unknown length. At each, the host waits for the card."""

        def waits(instruction: Instruction, _: Any) -> float:
            unknown = instruction.opcode == "while" and instruction.trips is None
            return unknown or instruction.opcode == "conditional"

        return int(self._total(waits))

    @property
    def operations(self) -> float:
        """Multiplications and additions in matrix products."""
        return self._total(Instruction.operations)

    @property
    def traffic_mb(self) -> float:
        """The size of all that a card receives from collectives."""

        def received(instruction: Instruction, _: Computation) -> float:
            opcode = instruction.opcode
            if opcode == "async-done":  # Its collective is counted where it is called.
                return 0
            return instruction.bytes if opcode.removesuffix("-done") in _COLLECTIVES else 0

        return self._total(received) / 1e6

    def _total(self, cost: Callable[[Instruction, Any], float], name: str = "ENTRY") -> float:
        total, computation = 0.0, self.computations[name]
        for instruction in computation.values():
            inner = max((self._total(cost, own) for own in instruction.called), default=0)
            total += cost(instruction, computation) + (instruction.trips or 1) * inner
        return total
