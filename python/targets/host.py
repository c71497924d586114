"""The CPU that this process runs on."""

import platform
import subprocess
from functools import cache
from importlib.resources import files


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def host_cpu_features() -> frozenset[str]:
    """LLVM's names, as IREE's runtime detects them."""
    tool = files("iree._runtime_libs") / "iree-cpuinfo"
    report = subprocess.run([str(tool)], capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in report.splitlines())
    return frozenset(row[0] for row in rows if row[1:] == ["1"])
