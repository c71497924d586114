"""The CPU that this process runs on."""

import ctypes
import platform
import subprocess
from functools import cache
from importlib.resources import files
from typing import Protocol

_PR_SVE_GET_VL = 51


class CpuNeeds(Protocol):
    """A target, or something that was compiled for one."""

    @property
    def architecture(self) -> str: ...
    @property
    def cpu_features(self) -> tuple[str, ...]: ...
    @property
    def vector_bits(self) -> int: ...


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def host_cpu_features() -> frozenset[str]:
    """LLVM's names, as IREE's runtime detects them."""
    return frozenset(name for name, is_present in _detect_features().items() if is_present)


def detectable_cpu_features() -> frozenset[str]:
    return frozenset(_detect_features())


@cache
def _detect_features() -> dict[str, bool]:
    tool = files("iree._runtime_libs") / "iree-cpuinfo"
    report = subprocess.run([str(tool)], capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in report.splitlines())
    return {row[0]: row[1] == "1" for row in rows if len(row) == 2}


def host_vector_bits() -> int:
    """The length of this thread's SVE vectors; 0 if there are none."""
    if host_architecture() != "aarch64" or platform.system() != "Linux":
        return 0
    state: int = ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0)
    return 8 * (state & 0xFFFF) if state > 0 else 0


def why_not_here(needs: CpuNeeds) -> str:
    """Ends the sentence "it was built for"; empty if this CPU is no obstacle."""
    if not needs.architecture:
        return ""
    if needs.architecture != host_architecture():
        return f"{needs.architecture}, and this CPU is {host_architecture()}"
    if missing := sorted(set(needs.cpu_features) - host_cpu_features()):
        return f"a CPU with {', '.join(missing)}, which this one lacks"
    if needs.vector_bits and needs.vector_bits != (bits := host_vector_bits()):
        return f"vectors of {needs.vector_bits} bits, and this CPU's have {bits}"
    return ""
