"""How many cycles a GPU kernel's threads need to issue their instructions, from its PTX."""

import functools
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# A core issues 128 instructions a cycle, but only 64 of the first kind and 16 of the second.
_INTEGER = frozenset(
    """BMSK F2FP FMNMX FSEL FSETP I2FP IABS IADD3 IMNMX ISETP LEA LOP3 MOV PLOP3 PRMT SEL SGXT SHF
    VIADD VIMNMX""".split()  # noqa: SIM905
)
_SPECIAL = frozenset(["F2F", "F2I", "FRND", "I2F", "MUFU"])
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\d+ )?([A-Z0-9_.]+)(.*);")


class Code(NamedTuple):
    """One thread's instructions, and those of its loop that loads most."""

    instructions: list[str]
    loop: list[str]

    def cycles(self, bytes_read: float) -> float:
        """A core's cycles for a thread that reads so much, which tells how long its loop runs."""
        trips = max(1, bytes_read / max(_loaded(self.loop), 1))

        def count(counts: Callable[[str], bool]) -> float:
            whole, loop = (sum(counts(op.split(".")[0]) for op in ops) for ops in self)
            return whole + (trips - 1) * loop

        integer, special = count(_INTEGER.__contains__), count(_SPECIAL.__contains__)
        return max(count(bool) / 128, integer / 64, special / 16)


@functools.cache
def disassemble(ptx: str) -> Code:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([_tool("ptxas"), "-arch=sm_90a", source, "-o", binary], check=True)
        listing = subprocess.check_output([_tool("nvdisasm"), "-c", binary], text=True)
    ops: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = [[]]
    for line in listing.splitlines():
        # What follows are the slow paths of division and roots, which few threads take.
        if ops and re.match(r"\s*\.weak|\$__internal", line):
            break
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(ops)
        elif (op := _INSTRUCTION.match(line)) and op[1] != "NOP":
            ops.append(op[1])
            target = re.search(r"\.L_x_\d+", op[2]) if op[1].startswith("BRA") else None
            if target and target[0] in labels:
                loops.append(ops[labels[target[0]] :])
    return Code(ops, max(loops, key=_loaded))


def narrowed_floats(ptx: str) -> int:
    """The stores of a float's lowest bits, which some releases of `ptxas` compile wrongly."""
    floats = set(re.findall(r"^\s*(?!cvt|setp)[\w.]+\.f32\s+(%\w+),", ptx, re.MULTILINE))
    stored = re.findall(r"st\.global\.[bsu](?:8|16)\s+\[.*\], (%\w+);", ptx)
    return sum(register in floats for register in stored)


def _loaded(ops: list[str]) -> int:
    """The bytes that these instructions load from global memory."""
    bits = (re.search(r"\.[US]?(128|64|16|8)\b", op) for op in ops if op.startswith("LDG"))
    return sum(int(found[1]) // 8 if found else 4 for found in bits)


def _tool(name: str) -> Path:
    found = next(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}"), None)
    if found is None:
        raise SystemExit(f"The time model needs {name}. Install the `gpu-compiler` extra.")
    return found
