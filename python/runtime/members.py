"""The threads that help with calls. One set of them serves all the models of a process.

A call posts its jobs on a board. Calls that follow each other take the same board, so members that
still spin after one model's call help with the next model's at once. Calls that overlap take a
board each, and the members divide themselves among those, on as many cores as the callers leave.
No call waits for a member, since it does itself the parts that nobody else takes.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from kpad.runtime.arrays import address_of, aligned_bytes
from kpad.runtime.devices import thread_count

CALLING, _SIZE, _YIELD, _LEAST_GRAINS, _MOST_PARTS, STOP = range(6)
_SLOTS, _SLOTS_PER_MEMBER = 48, 16
_PATIENCE = 50_000  # turns of a member's loop while CALLING is zero: about a millisecond
_CROWD_SECONDS = 0.005
_LIBC = ctypes.PyDLL(None)


@dataclass(frozen=True)
class Loop:
    """One module's copy of the members' loop, which runs the jobs of any module."""

    serve: Callable[[int, int, int], None]
    context: Any  # keeps the code loaded


class Board:
    """The slots that kernels/cpu/team.mlir describes. The caller has place 0."""

    def __init__(self, size: int) -> None:
        slots = aligned_bytes(8 * (_SLOTS + _SLOTS_PER_MEMBER * size)).view(np.int64)
        slots[:] = 0
        slots[_SIZE] = size
        slots[_YIELD] = ctypes.cast(_LIBC.sched_yield, ctypes.c_void_p).value or 0
        slots[_LEAST_GRAINS] = 128  # a part is at least 0.15 ms of work
        slots[_MOST_PARTS] = 16 if size > 1 else 1
        self.size, self.slots, self.address = size, slots.data, address_of(slots)
        self.free_places = set(range(1, size))
        self.next: Board | None = None  # for a call that finds this one taken


class Roster:
    def __init__(self) -> None:
        self.calls: dict[Board, Loop] = {}  # those under way
        # The most calls that overlapped lately. A caller between two calls still uses its core.
        self.crowd, self._crowd_ends = 1, 0.0
        self._waiting = threading.Lock()  # held by the one member that waits for a core
        self._first_boards: dict[int, Board] = {}
        self._lock = threading.RLock()  # a signal's handler may call a model
        self._alarms: SimpleQueue[tuple[Board, Loop]] = SimpleQueue()
        self._members: list[threading.Thread] = []
        self._places = 0  # for members, on all boards
        self._serving = 0
        self._cores, self._cpu = 1, -1

    def first_board(self, size: int) -> Board:
        with self._lock:
            if size not in self._first_boards:
                self._first_boards[size] = self._new_board(size)
            return self._first_boards[size]

    def board_after(self, board: Board) -> Board:
        with self._lock:
            board.next = board.next or self._new_board(board.size)
            return board.next

    def summon(self, board: Board, loop: Loop) -> None:
        """Starts a call that has taken the board."""
        if (self.crowd > 1 or len(self.calls) > 1) and self._count_crowd() > 1:
            # Members now look up from their work each millisecond, to see who needs them most.
            for other in self.calls.copy():
                other.slots[CALLING] = 0
            self._fill_places()
            return
        board.slots[CALLING] = 1
        if (cpu := _LIBC.sched_getcpu()) != self._cpu:
            self._keep_off(cpu, board.size)
        if board.free_places:
            self._wake(len(board.free_places), board, loop)

    def _count_crowd(self) -> int:
        if (now := time.monotonic()) > self._crowd_ends or len(self.calls) >= self.crowd:
            self.crowd, self._crowd_ends = len(self.calls), now + _CROWD_SECONDS
        return self.crowd

    def _fill_places(self) -> None:
        """Wakes members for the cores that are spare, or else one to wait for a core."""
        if self._alarms.empty() and not self._waiting.locked() and (call := self._neediest_call()):
            self._wake(max(1, min(len(call[0].free_places), self._spare_cores(call[0]))), *call)

    def _wake(self, count: int, board: Board, loop: Loop) -> None:
        unwoken = len(self._members) - self._serving - self._alarms.qsize()
        for _ in range(min(count, unwoken)):
            self._alarms.put((board, loop))

    def _spare_cores(self, board: Board) -> int:
        callers = max(1, len(self.calls), self.crowd if time.monotonic() < self._crowd_ends else 0)
        return max(self._cores, board.size) - callers - self._serving

    def _neediest_call(self) -> tuple[Board, Loop] | None:
        calls = [call for call in self.calls.copy().items() if call[0].free_places]
        return min(calls, key=lambda call: call[0].size - len(call[0].free_places), default=None)

    def _new_board(self, size: int) -> Board:
        self._cores, self._cpu = thread_count(None), -1
        self._places += size - 1
        with contextlib.suppress(RuntimeError):  # the system has no thread to give
            while len(self._members) < min(self._places, max(self._cores, size) - 1):
                member = threading.Thread(target=self._work, name="kpad", daemon=True)
                member.start()
                self._members.append(member)
        return Board(size)

    def _keep_off(self, cpu: int, size: int) -> None:
        """Keeps the members off the caller's core, where Linux likes to wake them."""
        self._cpu, allowed = cpu, os.sched_getaffinity(0)
        cores = allowed - {cpu} if len(allowed) >= size else allowed
        for member in self._members:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(member.native_id or 0, cores)

    def _work(self) -> None:
        """A member's life. The call that woke it may be over, but another often follows."""
        while True:
            call: tuple[Board, Loop] | None = self._alarms.get()
            call = self._neediest_call() or call
            while call and (self._serve(*call) or self._wait_for_core()):
                call = self._neediest_call()
            del call  # or its model would stay loaded

    def _serve(self, board: Board, loop: Loop) -> bool:
        """Says whether there was a place and a core to do so."""
        with self._lock:
            if not board.free_places or self._spare_cores(board) <= 0:
                return False
            board.free_places.remove(place := min(board.free_places))
            self._serving += 1
        if self.crowd > 1:
            self._fill_places()
        loop.serve(board.address, place, _PATIENCE)
        with self._lock:
            board.free_places.add(place)
            self._serving -= 1
        return True

    def _wait_for_core(self) -> bool:
        """Says whether to look again. One member does so for all, since each look takes the GIL."""
        if not self._waiting.acquire(blocking=False):
            return False
        time.sleep(_CROWD_SECONDS)
        self._waiting.release()
        return True


def roster() -> Roster:
    return _roster


def _forget_members() -> None:
    """A forked child does not have their threads. Nor may it free what they were using."""
    global _roster
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_roster))
    _roster = Roster()


_roster = Roster()
os.register_at_fork(after_in_child=_forget_members)
