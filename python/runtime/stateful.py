"""Calls a function whose last arguments are state that it updates in place."""

from collections.abc import Sequence

import numpy as np

from kpad.errors import Error
from kpad.runtime.arrays import address_of
from kpad.runtime.native import explain, rt
from kpad.runtime.session import _ELEMENT_TYPES, _FAILURES, Session
from kpad.weights import Array


class Bound:
    """An aligned array that IREE has been shown once, so that passing it again costs nothing."""

    def __init__(self, array: Array, buffer: rt.HalBuffer) -> None:
        self.array = array
        self._buffer, self._element = buffer, _ELEMENT_TYPES[array.itemsize]
        self.view = self.first(len(array))

    def first(self, rows: int) -> rt.HalBufferView:
        return rt.HalBufferView(self._buffer, (rows, *self.array.shape[1:]), self._element)


class StatefulSession(Session):
    """For a CPU. Nothing is checked: the caller must pass what the signature says."""

    def bind(self, array: Array) -> Bound:
        start = address_of(array)
        return Bound(array, self._import(start, start + array.nbytes))

    def step(self, views: Sequence[rt.HalBufferView], sizes: tuple[int, ...]) -> Array:
        """The first result; the others are the state. `sizes` decide the temporaries' sizes."""
        arguments, results = rt.VmVariantList(len(views)), rt.VmVariantList(len(views))
        for view in views:
            arguments.push_ref(view)
        with self._lock, self._team:
            self._device.prepare((id(self), *sizes))
            try:
                self._context.invoke(self._function, arguments, results)
            except _FAILURES as failure:
                raise Error(explain(failure)) from None
            self._arguments = arguments
        result = results.get_as_object(0, rt.HalBufferView)
        return np.ndarray(result.shape, self._result_types[0], result.map())
