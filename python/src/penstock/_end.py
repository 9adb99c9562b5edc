"""What the two ends of a stream have in common."""

import asyncio
import contextlib
import json
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypedDict

from . import _native
from ._asyncio import Turns, in_event_loop, poll
from ._errors import Error
from ._failure import FailureDetector, describe_for_producer, uncaught

_LIBRARY = os.fsencode(os.path.join(os.path.dirname(os.path.abspath(__file__)), "libpenstock.so"))
_UNCLOSED_TIMEOUT = 10.0  # seconds that garbage-collecting an unclosed stream may block
FAIL_WITHIN = 2.0  # seconds to spend on telling the other end of a failure


class Options(TypedDict, total=False):
    """The options of either end, named as the commands' flags are. None selects the default."""

    nats: str | None
    user: str | None
    password: str | None
    token: str | None
    creds: str | os.PathLike[str] | None
    nkey: str | os.PathLike[str] | None
    tlscert: str | os.PathLike[str] | None
    tlskey: str | os.PathLike[str] | None
    context: str | os.PathLike[str] | None
    tlsca: str | os.PathLike[str] | None
    tlsfirst: bool
    slots: int | None
    link: Literal["auto", "local", "rdma", "tcp"] | None
    require: Literal["zero-copy", "encrypted"] | None
    plaintext: bool
    device: str | None
    gid_index: int | None
    traffic_class: int | None
    service_level: int | None
    pkey: int | None
    rdma_mode: Literal["auto", "direct", "dmabuf", "peermem", "staged"] | None
    connections: int | None
    busy_poll: bool
    memory_budget: int | str | None
    timeout: float | None
    log: Literal["info", "warn", "error"] | None
    background: bool | None


def nanoseconds(timeout: float | None) -> int:
    """Convert a timeout in seconds to the C library's form, in which -1 means no timeout."""
    if timeout is None or timeout > 1e9:
        return -1
    if not timeout >= 0:
        raise ValueError(f"timeout={timeout}: give seconds, from 0, or None to wait for ever")
    return int(timeout * 1e9)


class End:
    """A stream handle of the C library. It is closed once: by close(), when its owner is collected, or at exit."""

    def __init__(self, owner: object, name: str, options: Iterable[tuple[str, object]], *, publishing: bool) -> None:
        options = list(options)
        if dict(options).get("background") is None:
            options.append(("background", in_event_loop()))
        texts = tuple(
            f"{key}={os.fspath(value) if isinstance(value, os.PathLike) else value}"
            for key, value in options
            if value is not None
        )
        self.handle = _native.open(_LIBRARY, publishing, name, texts)
        self.turns = Turns(self.handle)
        self._process = os.getpid()
        self._lock = threading.RLock()  # reentrant, as a signal handler may call close()
        self._last_report: str | None = None
        self._detector = FailureDetector() if publishing else None
        self._owner = weakref.ref(owner)
        self._finalizer = weakref.finalize(owner, self._close_unclosed)

    def report(self) -> dict[str, Any]:
        with self._lock:
            report: dict[str, Any] = json.loads(self._last_report or _native.report(self.handle))
        return report

    def wait_open(self) -> None:
        with self._closing_on_error():
            _native.wait_open(self.handle, -1)

    async def wait_open_async(self) -> None:
        with self._closing_on_error():
            await poll(lambda: _native.wait_open(self.handle, 0))

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Close a stream whose with block will never be entered."""
        try:
            yield
        except BaseException:
            if self._finalizer.detach() is not None:
                self._close_in_background()
            raise

    async def close_async(self, failure: str, timeout: float | None) -> None:
        timeout_ns = nanoseconds(timeout)
        if self._finalizer.detach() is None or os.getpid() != self._process:
            return
        try:
            async with asyncio.timeout(None if timeout_ns < 0 else timeout):
                await poll(lambda: _native.end(self.handle, _encode(failure), 0))
        except (TimeoutError, asyncio.CancelledError):
            self._close_in_background()
            raise
        except BaseException:
            self._free()
            raise
        self._free()

    def _close_in_background(self) -> None:
        """Freeing a stream that has not ended can take seconds, if the other end does not answer."""
        threading.Thread(target=self._free, name="penstock close").start()

    def close(self, failure: str, timeout: float | None) -> None:
        timeout_ns = nanoseconds(timeout)
        if self._finalizer.detach() is not None:
            self._close(failure, timeout_ns)

    def _close_unclosed(self) -> None:
        if os.getpid() != self._process:
            return
        failure: str | None = describe_for_producer(uncaught())
        if self._detector is not None:
            exiting = self._owner() is not None
            failure = self._detector.failure(None if exiting else sys._getframe(1).f_back)  # skip weakref's frame
            if failure is None or not failure and not self._ended_in_time():
                _native.end_at_exit(self.handle)
                return
        with contextlib.suppress(TimeoutError):  # the other end will report this one as lost
            self._close(failure or "", nanoseconds(FAIL_WITHIN if failure else _UNCLOSED_TIMEOUT))

    def _ended_in_time(self) -> bool:
        """End the stream cleanly. Return False if the consumers are slow; the ending continues in the background."""
        try:
            _native.end(self.handle, b"", nanoseconds(_UNCLOSED_TIMEOUT))
        except (TimeoutError, Error) as error:  # _close() will raise the Error again
            return isinstance(error, Error)
        return True

    def _close(self, failure: str, timeout_ns: int) -> None:
        if os.getpid() != self._process:
            return
        try:
            _native.end(self.handle, _encode(failure), timeout_ns)
        finally:
            self._free()

    def _free(self) -> None:
        with self._lock:
            self._last_report = _native.report(self.handle)
        _native.close(self.handle)


def _encode(failure: str) -> bytes:
    return failure.replace("\0", " ").encode(errors="replace")
