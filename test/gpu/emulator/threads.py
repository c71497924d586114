"""Runs all of a launch's threads side by side. Those furthest behind in the code go first."""

import ctypes
import math
from collections import deque

import numpy as np
from gpu.emulator import warps
from gpu.emulator.arithmetic import TYPES, compute, to_bits, typed

_DONE = 1 << 30
_LOCAL = 1 << 62  # where a thread's own memory is among generic addresses
_TOGETHER = {"shfl": 32, "vote": 32, "mma": 32, "ldmatrix": 32, "bar": 0}


class Launch:
    """Asserts that each access is aligned and in range. Copies land only when waited for."""

    def __init__(self, kernel, grid, block, shared_bytes, parameters, start, size):
        self.kernel, self.parameters, self.start = kernel, parameters, start
        self.threads, self.count = math.prod(block), math.prod(block) * math.prod(grid)
        self.everyone = np.arange(self.count)
        self.registers = {}
        for names, sizes, numbers in (
            (("tid", "ntid"), block, self.everyone % self.threads),
            (("ctaid", "nctaid"), grid, self.everyone // self.threads),
        ):
            places = np.unravel_index(numbers, sizes, order="F")
            for axis, place, length in zip("xyz", places, sizes, strict=True):
                self.registers[f"%{names[0]}.{axis}"] = place.astype(np.uint64)
                self.registers[f"%{names[1]}.{axis}"] = np.full(self.count, length, np.uint64)
        self.memories = {
            "global": np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))[None],
            "shared": np.full((math.prod(grid), shared_bytes), 255, np.uint8),
            "local": np.full((self.count, kernel.local_bytes), 255, np.uint8),
        }
        self.copies, self.groups = deque(), np.zeros(self.count, int)

    @np.errstate(all="ignore")
    def run(self):
        places, code = np.zeros(self.count, int), self.kernel.instructions
        while len(waiting := np.unique(places[places < _DONE])):
            place, who = next((p, w) for p in waiting if len(w := self._ready(places, p)))
            stop = min(waiting[waiting > place], default=_DONE)
            while True:
                step = code[place]
                chosen = who[self._read(step.guard, who) & 1 == 1] if step.guard else who
                place += 1
                if step.name in ("bra", "ret"):
                    places[who] = place
                    places[chosen] = (
                        self.kernel.labels[step.operands[0]] if step.operands else _DONE
                    )
                    break
                if len(chosen):
                    self._execute(step, slice(None) if len(chosen) == self.count else chosen)
                is_split = len(who) < self.count and code[place].name in _TOGETHER
                if place == stop or is_split:
                    places[who] = place
                    break

    def _ready(self, places, place):
        here, name = places == place, self.kernel.instructions[place].name
        if name in _TOGETHER:
            size = _TOGETHER[name] or self.threads
            arrived = here | (places == _DONE) if name == "bar" else here
            here &= arrived.reshape(-1, size).all(axis=1).repeat(size)
        return np.flatnonzero(here)

    def _read(self, operand, who):
        if isinstance(operand, str) and operand.startswith("!"):
            return ~self._read(operand[1:], who)
        if operand in self.registers:
            return self.registers[operand][who]
        # A memory's name is its first address, and a register that nothing wrote holds NaN.
        if isinstance(operand, str):
            operand = 0 if operand.startswith("__") else 2**64 - 1
        return np.full(self.count if isinstance(who, slice) else len(who), operand, np.uint64)

    def _write(self, register, who, bits):
        if isinstance(who, slice):
            self.registers[register] = bits.ravel()
        else:
            self.registers[register] = self._read(register, slice(None)).copy()
            self.registers[register][who] = bits.ravel()

    def _execute(self, step, who):
        name, modifiers, (first, *rest) = step.name, step.modifiers, step.operands or [None]
        if name == "cp":
            return self._copy(step, who)
        if name == "st":
            kind = TYPES[modifiers[-1]]
            values = np.stack([typed(self._read(x, who), kind) for x in _listed(rest[0])], 1)
            memory, places = self._locate(modifiers, first, who, values[0].nbytes)
            memory[places] = values.view(np.uint8)
        elif name != "bar":
            results = self._results(name, modifiers, len(_listed(first)), rest, who)
            for register, bits in zip(_listed(first), results, strict=True):
                self._write(register, who, bits)
        return None

    def _results(self, name, modifiers, count, sources, who):
        if name in ("ld", "ldmatrix"):
            kind = TYPES["b32" if name == "ldmatrix" else modifiers[-1]]
            if "param" in modifiers:
                return [to_bits(typed(self._read(self.parameters[sources[0][0]], who), kind), kind)]
            memory, places = self._locate(modifiers, sources[0], who, count * kind.itemsize)
            values = to_bits(memory[places].view(kind), kind)
            return list(values.T) if name == "ld" else warps.matrices(values, "trans" in modifiers)
        if name == "mma":
            parts = ([self._read(x, who).reshape(-1, 32) for x in part] for part in sources)
            return warps.multiply("tf32" in modifiers, *parts)
        values = [self._read(x, who) for source in sources for x in _listed(source)]
        if name == "shfl":
            assert "bfly" in modifiers
            return [values[0].reshape(-1, 32)[:, warps.LANE ^ int(values[1][0])]]
        if name == "vote":
            assert "any" in modifiers
            return [(values[0] & 1).reshape(-1, 32).max(axis=1).repeat(32)]
        if name == "cvta":
            return [values[0] ^ _LOCAL * ("local" in modifiers)]
        if name == "mov":  # it also packs and unpacks
            width = 8 * TYPES[modifiers[-1]].itemsize // max(count, len(values))
            whole = sum((x & 2**width - 1) << n * width for n, x in enumerate(values))
            return [values[0] >> n * width for n in range(count)] if count > 1 else [whole]
        return [compute(name, modifiers, values)]

    def _locate(self, modifiers, address, who, size, valid=None):
        """A memory, and the index of each thread's bytes in it."""
        addresses = (self._read(address[0], who).astype(np.int64) + address[1])[:, None]
        space = next((name for name in modifiers if name in self.memories), None)
        space = space or ("local" if addresses[0] >= _LOCAL else "global")
        owners = {"global": 0 * self.everyone, "shared": self.everyone // self.threads}
        places = addresses - self.start if space == "global" else addresses & 0xFFFFFFFF
        assert not (places % size).any(), f"misaligned in {space} memory"
        places = places + np.arange(size)
        places = places if valid is None else places * valid
        assert (places >= 0).all(), f"before {space} memory"
        return self.memories[space], (owners.get(space, self.everyone)[who, None], places)

    def _copy(self, step, who):
        if "commit_group" in step.modifiers:
            self.groups[who] += 1
        elif "wait_group" in step.modifiers:
            limits = np.zeros(self.count, int)
            limits[who] = self.groups[who] - step.operands[0]
            for _ in range(len(self.copies)):
                copy = threads, groups, owners, places, data = self.copies.popleft()
                landed = groups < limits[threads]
                self.memories["shared"][owners[landed], places[landed]] = data[landed]
                if not landed.all():
                    self.copies.append([part[~landed] for part in copy])
        else:
            target, source, size, *length = step.operands
            valid = np.arange(size) < self._read((length or [size])[0], who).astype("u4")[:, None]
            memory, places = self._locate(["global"], source, who, size, valid)
            data = memory[places] * valid
            memory, places = self._locate(["shared"], target, who, size)
            memory[places] = 255  # a copy may land at any time from now on
            self.copies.append([self.everyone[who], self.groups[who].copy(), *places, data])


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]
