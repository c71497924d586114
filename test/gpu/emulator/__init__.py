"""A pytest plug-in that stands in for an NVIDIA GPU: `pytest -p gpu.emulator test/gpu`.

IREE's real CUDA runtime calls driver.c, which hands each launch to an interpreter of PTX.
"""

import ctypes
import subprocess
import tempfile
import traceback
from pathlib import Path

from gpu.emulator.parser import parse_kernel
from gpu.emulator.threads import Launch

_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_char_p,
    *[ctypes.POINTER(ctypes.c_uint)] * 2,
    ctypes.c_uint,
    ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)),
)


def _load_driver():
    """IREE asks for libcuda.so and kpad for libcuda.so.1. Loaded libraries answer to both."""
    with tempfile.TemporaryDirectory() as folder:
        real, alias = (Path(folder, name) for name in ("libcuda.so.1", "libcuda.so"))
        compiler = ["cc", "-shared", "-fPIC", "-Wl,--no-as-needed"]
        source = Path(__file__).with_name("driver.c")
        subprocess.run([*compiler, f"-Wl,-soname,{real.name}", source, "-o", real], check=True)
        subprocess.run([*compiler, f"-Wl,-soname,{alias.name}", real, "-o", alias], check=True)
        driver = ctypes.CDLL(real)
        ctypes.CDLL(alias)
    return driver


@_LAUNCH
def _launch(module, name, grid, block, shared_bytes, arguments):
    try:
        kernel = parse_kernel(module, name.decode())
        values = {name: arguments[n][0] for n, name in enumerate(kernel.parameters)}
        memory = ctypes.c_void_p.in_dll(_DRIVER, "memory").value
        size = ctypes.c_size_t.in_dll(_DRIVER, "used").value
        Launch(kernel, grid[:3], block[:3], shared_bytes, values, memory, size).run()
    except Exception:
        traceback.print_exc()
        return 1
    return 0


_DRIVER = _load_driver()
_DRIVER.set_launcher(_launch)
