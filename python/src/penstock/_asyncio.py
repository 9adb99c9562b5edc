"""Waiting in an event loop, with no thread.

Every call into the library has a timeout of 0, and either does all its work or none. Nothing is awaited between such a
call and the return to the caller, so a task that is cancelled has neither taken nor sent a frame.
"""

import asyncio
import os
from collections.abc import Callable
from typing import TypeVar

from . import _native

T = TypeVar("T")


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def readable(fd: int) -> None:
    """Wait until the descriptor is readable, and close it. With -1 there is nothing to wait for."""
    if fd < 0:
        return
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    try:
        loop.add_reader(fd, ready.set)
        await ready.wait()
    finally:
        loop.remove_reader(fd)
        os.close(fd)


async def poll(attempt: Callable[[], None]) -> None:
    """Repeat a call until it does not time out. This is for opening and closing, which have no descriptor."""
    pause = 0.001
    while True:
        try:
            return attempt()
        except TimeoutError:
            pass
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.05)


class Turns:
    """Lets the tasks that share a stream use it one at a time, in the order in which they came."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    async def take(self, attempt: Callable[[], T], timeout_ns: int, fence: Callable[[], int] | None = None) -> T:
        """Repeat a call until it does not time out, after waiting for the descriptor that fence returns."""
        await asyncio.sleep(0)  # or else a stream that is always ready would keep every other task from running
        async with asyncio.timeout(None if timeout_ns < 0 else timeout_ns / 1e9), self._lock():
            if fence is not None:
                await readable(fence())
            while True:
                try:
                    return attempt()
                except TimeoutError:
                    pass
                await readable(self._poll_fd())

    def _lock(self) -> asyncio.Lock:
        loop = asyncio.get_running_loop()
        if loop not in self._locks:
            for old in list(self._locks):
                if old.is_closed():
                    self._locks.pop(old, None)
            self._locks[loop] = asyncio.Lock()
        return self._locks[loop]

    def _poll_fd(self) -> int:
        try:
            return _native.poll_fd(self._handle)
        except ValueError:  # another thread has just closed the stream, as the next attempt will say
            return -1
