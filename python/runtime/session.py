"""Calls a function of an IREE module on NumPy arrays, copying as little as it can."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kpad.errors import Error
from kpad.runtime.arrays import ALIGNMENT, address_of, aligned_bytes, borrow, bytes_of
from kpad.runtime.devices import Device
from kpad.runtime.native import explain, rt
from kpad.weights import SCOPE, Array

_FAILURES = (RuntimeError, ValueError, IndexError, MemoryError)
_BYTE = np.dtype(np.uint8)
_HOST_MEMORY = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT)
_IMMUTABLE = int(rt.BufferUsage.SHARING_IMMUTABLE)
# By item size. An opaque type passes for any other; the caller has checked the real one.
_ELEMENT_TYPES = {
    1: int(rt.HalElementType.OPAQUE_8),
    2: int(rt.HalElementType.OPAQUE_16),
    4: int(rt.HalElementType.OPAQUE_32),
    8: int(rt.HalElementType.OPAQUE_64),
    16: int(rt.HalElementType.COMPLEX_128),
}


def parameter_index(weights: Mapping[str, Array]) -> Any:
    """IREE's table of weights, over the same bytes."""
    index = rt.ParameterIndex()
    for key, data in weights.items():
        index.add_buffer(key, data)
    return index


class Session:
    def __init__(
        self,
        device: Device,
        module: bytes | Array,
        entry: str,
        weights: Mapping[str, Array],
        result_types: Sequence[np.dtype[Any]],
    ) -> None:
        self.process = os.getpid()
        self._device = device
        self._result_types = result_types
        self._lock = threading.Lock()
        self._staging: dict[int, Array] = {}
        self._last_arguments: Any = None
        try:
            compiled = rt.VmModule.copy_buffer(device.instance, module)
            provider = parameter_index(weights).create_provider(scope=SCOPE)
            modules = [
                rt.create_io_parameters_module(device.instance, provider),
                rt.create_hal_module(device.instance, device.hal),
                compiled,
            ]
            self._context = rt.VmContext(device.instance, modules)
        except _FAILURES as failure:
            raise Error(f"IREE could not load it: {explain(failure)}") from None
        self._function = compiled.lookup_function(entry)
        if self._function is None:
            raise Error(f"its module has no function {entry!r}")

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The results share memory with nothing else."""
        with self._lock:
            self._device.prepare((id(self), *[array.shape for array in arrays]))
            try:
                return self._call_host(arrays) if self._device.is_host else self._call_gpu(arrays)
            except _FAILURES as failure:
                raise Error(explain(failure)) from None

    def _call_host(self, arrays: Sequence[Array]) -> list[Array]:
        taken: list[tuple[int, int]] = []  # the address ranges of the arguments and results
        arguments = rt.VmVariantList(len(arrays))
        for position, array in enumerate(arrays):
            address, size = address_of(array), array.nbytes
            if address % ALIGNMENT or not array.flags.c_contiguous:
                address = self._stage(position, array)
            taken.append((address, address + size))
            buffer = self._device.allocator.import_host_allocation(
                borrow(address, size), _HOST_MEMORY, _USAGE
            )
            arguments.push_ref(
                rt.HalBufferView(buffer, array.shape, _ELEMENT_TYPES[array.itemsize])
            )
        views = self._invoke(arguments)

        results = []
        for view, dtype in zip(views, self._result_types, strict=True):
            size = view.byte_length
            if not size:
                results.append(np.empty(view.shape, dtype))
                continue
            # Only a flat array owns the mapping in a way that NumPy's views of it inherit.
            data = view.map().asarray((size,), _BYTE)
            start = address_of(data)
            if view.get_buffer().allowed_usage() & _IMMUTABLE or any(
                start < end and begin < start + size for begin, end in taken
            ):
                data = data.copy()
            taken.append((start, start + size))
            results.append(np.ndarray(view.shape, dtype, data))
        return results

    def _stage(self, position: int, array: Array) -> int:
        """Copies an argument into aligned memory that later calls reuse."""
        staging = self._staging.get(position)
        if staging is None or staging.size <= array.nbytes:
            staging = self._staging[position] = aligned_bytes(array.nbytes + 1)
        np.ndarray(array.shape, array.dtype, staging.data)[...] = array
        return address_of(staging)

    def _invoke(self, arguments: Any) -> list[Any]:
        results = rt.VmVariantList(len(self._result_types))
        try:
            self._context.invoke(self._function, arguments, results)
        finally:
            # A worker that dropped the last reference to an argument would wait for the GIL.
            self._last_arguments = arguments
        return [results.get_as_object(i, rt.HalBufferView) for i in range(len(results))]

    def _call_gpu(self, arrays: Sequence[Array]) -> list[Array]:
        arguments = rt.VmVariantList(len(arrays))
        for array in arrays:
            data = bytes_of(array) if array.size else np.zeros(4, np.uint8)
            buffer = self._device.allocator.allocate_buffer_copy(
                int(rt.MemoryType.DEVICE_LOCAL), _USAGE, self._device.hal, data
            )
            arguments.push_ref(
                rt.HalBufferView(buffer, array.shape, _ELEMENT_TYPES[array.itemsize])
            )
        views = self._invoke(arguments)
        return [self._download(*pair) for pair in zip(views, self._result_types, strict=True)]

    def _download(self, view: Any, dtype: np.dtype[Any]) -> Array:
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        # Vulkan cannot copy straight into memory that is not aligned to a page.
        source = view.get_buffer()
        staging = self._device.allocator.allocate_buffer(
            int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE),
            int(rt.BufferUsage.TRANSFER_TARGET) | int(rt.BufferUsage.MAPPING_SCOPED),
            source.byte_length(),
        )
        done = self._device.hal.create_semaphore(0)
        self._device.hal.queue_copy(source, staging, [], [(done, 1)])
        done.wait(1)
        data = staging.map().asarray((view.byte_length,), _BYTE).copy()
        return np.ndarray(view.shape, dtype, data)
