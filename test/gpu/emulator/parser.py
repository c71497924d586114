"""Reads a kernel from the PTX that LLVM writes."""

import re
import struct
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Instruction:
    guard: str  # a predicate, after "!" if negated; or empty
    name: str
    modifiers: tuple[str, ...]
    operands: tuple  # names, bits, lists of those, and (base, offset) for an address


@dataclass(frozen=True)
class Kernel:
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]
    local_bytes: int


@cache
def parse_kernel(module: bytes, name: str) -> Kernel:
    text = re.sub(r"//.*", "", module.decode())
    header, body = re.search(rf"\.entry {name}\((.*?)\).*?\n{{(.*?)\n}}", text, re.S).groups()
    instructions, labels = [], {}
    for statement in body.split(";"):
        *before, statement = re.split(r"(\$\w+):", statement)
        labels |= dict.fromkeys(before[1::2], len(instructions))
        found = re.match(r"[\s{}]*(?:@(\S+)\s+)?([a-z][\w.]*)(.*)", statement, re.S)
        if found:
            opcode, *modifiers = found[2].split(".")
            operands = tuple(map(_operand, re.findall(r"{[^}]*}|[^,\s]+", found[3])))
            instructions.append(Instruction(found[1] or "", opcode, tuple(modifiers), operands))
    local = re.search(r"__local_depot\d+\[(\d+)\]", body)
    parameters = re.findall(r"\w+_param_\d+", header)
    return Kernel(parameters, instructions, labels, int(local[1]) if local else 0)


def _operand(text):
    if text.startswith("{"):
        return [_operand(part.strip()) for part in text[1:-1].split(",")]
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return _operand(base), int(offset or 0)
    if re.fullmatch(r"0[fd][0-9A-F]+", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return struct.unpack("I", struct.pack("f", float(text)))[0]
    return int(text.rstrip("U"), 0) % 2**64 if re.match(r"-?\d", text) else text
