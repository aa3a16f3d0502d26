"""Counting kernels, memory traffic and estimated cycles in optimised HLO."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# These name or regroup buffers, and launch nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_FREE |= {"after-all", "partition-id", "replica-id"}
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
# Newer compilers launch a fusion through `async-start`.
_CALLS = ("conditional", "call", "async-start")
_WINDOW_READS = ("slice", "dynamic-slice", "gather")
_WINDOW_WRITES = {"dynamic-update-slice": 1, "scatter": 2}
_UNKNOWN_CYCLES = 2**60

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,)]+)", self.arguments)

    @property
    def arrays(self) -> list[tuple[int, int]]:
        """The elements and the bits per element of each result."""
        return [
            (math.prod(int(size) for size in sizes.split(",") if size), int(bits or 8))
            for bits, sizes in _ARRAY.findall(self.shape)
        ]

    @property
    def nbytes(self) -> float:
        return sum(elements * bits / 8 for elements, bits in self.arrays)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Launch(NamedTuple):
    """One kernel, and how often a step runs it. Only the TPU compiler estimates cycles."""

    instruction: Instruction
    times: int
    nbytes: float
    cycles: int


Computation = dict[str, Instruction]


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                body = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                body[found[1]] = Instruction(*(part or "" for part in found.groups()))

    def largest_collective(self) -> int:
        """The elements of the largest array that a collective returns, in any branch."""
        return max(
            (
                elements
                for computation in self.computations.values()
                for instruction in computation.values()
                if instruction.opcode.removesuffix("-start") in _COLLECTIVES
                for elements, _ in instruction.arrays
            ),
            default=0,
        )

    def launches(
        self, trips: Callable[[Instruction], int | None], without: str = "", name: str | None = None
    ) -> Iterator[Launch]:
        """The kernels of a step that takes the shortest branch of each conditional.

        `trips` gives the length of a loop whose length is dynamic, and None for any other.
        Instructions whose names contain `without` are left out.
        """
        scope = self.computations[name or self.entry]
        for instruction in scope.values():
            opcode = instruction.opcode
            if without and without in instruction.attributes:
                continue
            if opcode == "while":
                times = trips(instruction)
                times = self._static_trips(instruction) if times is None else times
                for part, extra in (("body", 0), ("condition", 1)):
                    for launch in self.launches(
                        trips, without, instruction.attribute(rf"{part}=%([^\s,]+)")
                    ):
                        yield launch._replace(times=launch.times * (times + extra))
            elif opcode in _CALLS:
                branches = [
                    list(self.launches(trips, without, n)) for n in self._called(instruction)
                ]
                yield from min(branches, key=len)
            elif not self._is_free(instruction):
                cycles = int(instruction.attribute(r'"estimated_cycles":"(\d+)"') or 0)
                traffic = self._traffic(instruction, scope)
                yield Launch(instruction, 1, traffic, cycles * (cycles < _UNKNOWN_CYCLES))

    def waits(self, trips: Callable[[Instruction], int | None], name: str | None = None) -> int:
        """How often that step waits for the host: at each branch, and each test of an open loop."""
        total = 0
        for instruction in self.computations[name or self.entry].values():
            if instruction.opcode == "while":
                times = trips(instruction)
                times = self._static_trips(instruction) if times is None else times
                total += times * self.waits(trips, instruction.attribute(r"body=%([^\s,]+)"))
                total += (times + 1) * ("known_trip_count" not in instruction.attributes)
            elif instruction.opcode in _CALLS:
                total += min(self.waits(trips, each) for each in self._called(instruction))
                total += instruction.opcode == "conditional"
        return total

    def _called(self, instruction: Instruction) -> list[str]:
        names = re.findall(r"%([^\s,}]+)", instruction.attributes.split("metadata=")[0])
        return [name for name in names if name in self.computations]

    @staticmethod
    def _is_free(instruction: Instruction) -> bool:
        return (
            instruction.opcode in _FREE
            or instruction.opcode.endswith(("-start", "-done"))
            or "Bitcast" in instruction.attribute(r'custom_call_target="(\w+)"')
        )

    def _static_trips(self, loop: Instruction) -> int:
        if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # The TPU compiler drops trip counts, but its condition still compares with the bound.
        condition = self.computations[loop.attribute(r"condition=%([^\s,]+)")].values()
        bounds = [i.arguments for i in condition if i.opcode == "constant"]
        return max((int(bound) for bound in bounds if bound.isdecimal()), default=1)

    def _traffic(self, instruction: Instruction, scope: Computation) -> float:
        """Bytes read and written. A buffer counts only for the windows that are touched."""
        if instruction.opcode == "fusion":
            inside = self.computations[instruction.attribute(r"calls=%([^\s,]+)")]
        else:
            inside = {n: scope[n]._replace(opcode="parameter") for n in instruction.operands}
            inside[instruction.name] = instruction
        users: dict[str, list[Instruction]] = {name: [] for name in inside}
        for user in inside.values():
            for operand in user.operands if user.opcode != "parameter" else ():
                users[operand].append(user)

        def read(name: str, size: float) -> float:
            total = 0.0
            for user in users[name]:
                if user.opcode in ("bitcast", "reshape") and users[user.name]:
                    total += read(user.name, size)
                elif user.opcode in _WINDOW_READS and user.operands[0] == name:
                    total += user.nbytes
                elif user.opcode in _WINDOW_WRITES and user.operands[0] == name:
                    # It is updated in place, so the result counts for the window alone.
                    total += inside[user.operands[_WINDOW_WRITES[user.opcode]]].nbytes - size
                else:
                    total += size
            return min(total, size)

        parameters = (each for each in inside.values() if each.opcode == "parameter")
        return instruction.nbytes + sum(read(each.name, each.nbytes) for each in parameters)
