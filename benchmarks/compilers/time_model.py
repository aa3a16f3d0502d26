"""A step's time on an H200, reckoned from the compiler's output. It is an estimate, not a timing.

A kernel takes the longest of its memory traffic, its instructions and the start of its blocks.
Each launch and each wait for the host adds a fixed time. The cache is left out.
"""

import collections
import math
import re
from pathlib import Path
from typing import NamedTuple

from benchmarks.compilers import machine_code
from benchmarks.compilers.hlo import Launch

BYTES_A_SECOND = 4.3e12
CORES, CYCLES_A_SECOND = 132, 1.98e9
LAUNCH_SECONDS, WAIT_SECONDS = 4e-6, 50e-6

# A kernel that moves less than this is over within its launch.
_LEAST_WORTH_READING = 2e6
_GRID = re.compile(r"(\S+) grid: \[(\d+), (\d+), (\d+)\] threads: \[(\d+)")


class KernelTime(NamedTuple):
    """The seconds that each limit would take, over all the runs of a kernel in one step."""

    name: str
    traffic: float
    instructions: float
    blocks: float

    @property
    def seconds(self) -> float:
        return max(self.traffic, self.instructions, self.blocks)


def step_seconds(kernels: list[KernelTime], launches: int, waits: int) -> float:
    busy = sum(kernel.seconds for kernel in kernels)
    return busy + launches * LAUNCH_SECONDS + waits * WAIT_SECONDS


def kernel_times(launches: list[Launch], dump: Path) -> list[KernelTime]:
    """`dump` is the folder that XLA wrote for this one module."""
    sequence = next(dump.glob("*.thunk_sequence.txt")).read_text()
    grids = {name: tuple(map(int, sizes)) for name, *sizes in _GRID.findall(sequence)}
    sources = (path.read_text() for path in dump.glob("*.ptx"))
    ptx = {found[1]: text for text in sources if (found := re.search(r"\.entry (\w+)", text))}

    # Equal kernels are compiled once, under the first one's name.
    twins = collections.defaultdict(list)
    for launch in launches:
        twins[_likeness(launch)].append(_symbol(launch))

    def time(launch: Launch) -> KernelTime:
        names = (_symbol(launch), *twins[_likeness(launch)])
        name = next((name for name in names if name in ptx and name in grids), None)
        cycles, blocks = 0.0, 0
        if name and launch.nbytes > _LEAST_WORTH_READING:
            blocks, threads = math.prod(grids[name][:3]), math.prod(grids[name])
            read = (launch.nbytes - launch.instruction.nbytes) / threads
            cycles = threads * machine_code.disassemble(ptx[name]).cycles(read) / CORES
        seconds = (
            launch.nbytes / BYTES_A_SECOND,
            cycles / CYCLES_A_SECOND,
            blocks / CYCLES_A_SECOND,
        )
        return KernelTime(launch.instruction.name, *(launch.times * each for each in seconds))

    return list(map(time, launches))


def _symbol(launch: Launch) -> str:
    return re.sub(r"\W", "_", launch.instruction.name)


def _likeness(launch: Launch) -> tuple[str, str, int]:
    instruction = launch.instruction
    return re.sub(r"[._]\d+$", "", instruction.name), instruction.shape, round(launch.nbytes)
