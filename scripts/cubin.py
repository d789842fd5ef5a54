"""What a compiled CUDA kernel uses and what its loops are made of, read with the cuobjdump that Triton ships."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)([^;]*);")  # address, opcode, operands


class Loop(NamedTuple):
    opcodes: Counter[str]  # what one warp issues in one iteration

    def count(self, pattern: str) -> int:
        return sum(n for opcode, n in self.opcodes.items() if re.match(pattern, opcode))

    @property
    def instructions_per_mflop(self) -> int | None:
        """None unless the loop multiplies with `mma.sync`, whose opcode gives its shape: HMMA.16816 is 16 x 8 x 16."""
        flop = sum(2 * 16 * 8 * depth * self.count(rf"HMMA\.168{depth}\b") for depth in (4, 8, 16))
        flop += 2 * 16 * 8 * 32 * self.count(r"IMMA\.16832\b")
        return round(self.opcodes.total() * 1e6 / flop) if flop else None

    @property
    def spills(self) -> int:
        return self.count("LDL|STL")

    @property
    def blocking_tile_loads(self) -> int:
        """Tile lists, lse and key masks are read 4 bytes or 1 byte at a time. Any other width is q, k, v or dout."""
        return self.count(r"LDG\..*\b([US]16|64|128|256)\b")


class Cubin(NamedTuple):
    registers: int
    stack_bytes: int
    main_loops: list[Loop]  # the innermost loops that compute a softmax's exponentials


def read(binary: bytes) -> Cubin:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.findall(rf"{name}:(\d+)", listing)[0]) for name in ("REG", "STACK"))
    return Cubin(registers, stack, main_loops(listing))


def main_loops(listing: str) -> list[Loop]:
    """A loop is the code between a backward branch and its target."""
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in _INSTRUCTION.findall(listing)]
    exits = [address for address, opcode, _ in code if opcode == "EXIT"]
    loops = {}
    for end, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)", operands) if opcode.startswith("BRA") else None
        # The retries of a barrier's wait are placed after the last exit, and branch back without being loops.
        if target and (start := int(target[1], 16)) < end < max(exits):
            loop = Loop(Counter(opcode for address, opcode, _ in code if start <= address <= end))
            if loop.count(r"MUFU\.EX2"):
                loops[start, end] = loop
    return [
        loop
        for (start, end), loop in loops.items()
        if not any(start <= inner[0] and inner[1] <= end for inner in loops.keys() - {(start, end)})
    ]
