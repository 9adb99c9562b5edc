"""Sending a stream."""

import contextlib
import operator
import sys
import time
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, Self, TypedDict, Unpack

from . import _native
from ._arrays import Arrays, capsules, checked_name
from ._end import FAIL_WITHIN, End, Options, nanoseconds
from ._errors import Error
from ._failure import describe, uncaught
from ._format import Item
from ._native import Frame

_NOW = -1  # PENSTOCK_NOW
_NEXT_SEQUENCE = 2**64 - 1
_TRACEPARENT_LENGTH = 55


def _unsigned(name: str, value: int, limit: int) -> int:
    if not 0 <= (value := operator.index(value)) < limit:
        raise ValueError(f"{name}={value}: it must be from 0 to {limit - 1}")
    return value


def _times(captured_ns: int | None, ingested_ns: int | None) -> tuple[int, int]:
    """Convert the two times to the C library's form, in which two zeros mean now."""
    if ingested_ns is None:
        return captured_ns or 0, _NOW if captured_ns == 0 else 0
    if not 0 < ingested_ns < 2**63:
        raise ValueError(f"ingested_ns={ingested_ns}: give nanoseconds since 1970, as time.time_ns() does")
    return time.time_ns() if captured_ns is None else captured_ns, ingested_ns


class Header(TypedDict, total=False):
    """What travels with a frame, as keywords of send(). None selects that of `like`, or else the default."""

    epoch: int | None
    """By default this publisher's own."""
    sequence: int | None
    """By default one more than the last, from 0."""
    captured_ns: int | None
    """The capture time; by default now. For a recording it may count from 0."""
    ingested_ns: int | None
    """The time from which latency is measured. By default captured_ns if that is recent, and otherwise now."""
    traceparent: str | None
    """The W3C trace context to continue."""
    flags: int
    """The high 16 bits are yours."""
    metadata: bytes | None
    """Up to 64 bytes."""
    named_metadata: Mapping[str, bytes] | None
    """Up to 64 KiB in all. They are added to the entries of `like`, and an empty value removes one."""


def _header(
    like: Frame | Item | None,
    *,
    epoch: int | None = None,
    sequence: int | None = None,
    captured_ns: int | None = None,
    ingested_ns: int | None = None,
    traceparent: str | None = None,
    flags: int = 0,
    metadata: bytes | None = None,
    named_metadata: Mapping[str, bytes] | None = None,
) -> tuple[object, ...]:
    """Convert a Header to the native module's form."""
    clock = ""
    if like is not None:
        if not isinstance(like, Frame | Item):
            raise TypeError(f"like is a {type(like).__name__}: give a frame that was received, or one of its items")
        if captured_ns is None:
            captured_ns, clock = like.captured_ns, like.clock
        epoch = like.epoch if epoch is None else epoch
        sequence = like.sequence if sequence is None else sequence
        ingested_ns = like.ingested_ns if ingested_ns is None else ingested_ns
        traceparent = like.traceparent if traceparent is None else traceparent
        metadata = like.metadata if metadata is None else metadata
        named_metadata = {**like.named_metadata, **(named_metadata or {})}
    if traceparent and len(traceparent) != _TRACEPARENT_LENGTH:
        raise ValueError(f"the traceparent {traceparent!r} is not of the form 00-TRACE-SPAN-FLAGS")
    return (
        0 if epoch is None else _unsigned("epoch", epoch, 2**64),
        _NEXT_SEQUENCE if sequence is None else _unsigned("sequence", sequence, _NEXT_SEQUENCE),
        *_times(captured_ns, ingested_ns),
        clock,
        _unsigned("flags", flags, 2**32),
        b"" if metadata is None else metadata,
        tuple(map(_entry, named_metadata.items())) if named_metadata else (),
        traceparent or "",
    )


_DEFAULT_HEADER = _header(None)


def _entry(entry: tuple[str, bytes]) -> tuple[str, bytes]:
    name, value = entry
    checked_name(name)
    try:
        return entry if type(value) is bytes else (name, memoryview(value).tobytes())
    except TypeError:
        raise TypeError(f"the metadata entry {name!r} is a {type(value).__name__}: encode it as bytes") from None


class Publisher:
    """The sending end of a stream, from publish(). Threads and tasks may share it."""

    def __init__(self, name: str, options: Iterable[tuple[str, object]]) -> None:
        self._end = End(self, name, options, publishing=True)
        self._earlier_error = sys.exception()  # already being handled, so it is not this stream's failure

    def send(
        self,
        array: Arrays,
        *,
        like: Frame | Item | None = None,
        timeout: float | None = None,
        **header: Unpack[Header],
    ) -> None:
        """Copy an array, or a dictionary of arrays, into a slot, and send that. On return they may be changed.

        The first frame gives the stream its types, shapes and memory, and waits for the consumers. A later one
        may have fewer rows, and may leave out parts. Any other change starts a new format, which is slow.

        Args:
            array: Any DLPack array, on the host or a CUDA GPU; or a mapping of names to such arrays, or to None.
            like: The frame or item that this one was made from. It passes on its epoch, sequence, times, trace
                and metadata, even if it has been released.
            timeout: Seconds to wait for consumers and a slot. After TimeoutError nothing was sent.
            header: epoch, sequence, captured_ns, ingested_ns, traceparent, flags, metadata and named_metadata.
        """
        fields = _header(like, **header) if header or like is not None else _DEFAULT_HEADER
        _native.send(self._end.handle, capsules(array), fields, False, nanoseconds(timeout))

    async def send_async(
        self,
        array: Arrays,
        *,
        like: Frame | Item | None = None,
        timeout: float | None = None,
        **header: Unpack[Header],
    ) -> None:
        """Like send(), for asyncio. If it is cancelled or times out, nothing was sent.

        The event loop also runs while the GPU finishes the arrays, and that wait counts towards the timeout.
        """
        arrays, fields = capsules(array), _header(like, **header)
        await self._end.turns.take(
            lambda: _native.send(self._end.handle, arrays, fields, True, 0),
            nanoseconds(timeout),
            lambda: _native.fence_fd(arrays),
        )

    @property
    def dropped(self) -> dict[str, int]:
        """How many frames were dropped before any consumer was offered them, by cause."""
        return dict(self.report()["dropped"])

    def report(self) -> dict[str, Any]:
        """Return what the producer command's --report writes. It works after close() too."""
        return self._end.report()

    def close(self, timeout: float | None = None) -> None:
        """End the stream, and wait until the consumers have received every frame.

        It raises FramesMissingError if a lossless consumer failed before the end.
        After timeout seconds it stops anyway and raises TimeoutError, and the consumers lose their producer.
        Within an except block, or a finally block after an exception, the consumers fail with that exception's text.
        """
        self._close(self._current_failure(), timeout)

    async def aclose(self, timeout: float | None = None) -> None:
        """Like close(), for asyncio. If it is cancelled, the consumers lose their producer."""
        await self._close_async(self._current_failure(), timeout)

    def _current_failure(self) -> str:
        error = sys.exception()
        return describe(uncaught() if error is None or error is self._earlier_error else error)

    def _close(self, failure: str, timeout: float | None) -> None:
        if not failure:
            self._end.close("", timeout)
            return
        with contextlib.suppress(TimeoutError, Error):  # these would hide the original exception
            self._end.close(failure, FAIL_WITHIN)

    async def _close_async(self, failure: str, timeout: float | None) -> None:
        if not failure:
            await self._end.close_async("", timeout)
            return
        with contextlib.suppress(TimeoutError, Error):
            await self._end.close_async(failure, FAIL_WITHIN)

    def __enter__(self) -> Self:
        self._end.wait_open()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(describe(error), None)

    async def __aenter__(self) -> Self:
        await self._end.wait_open_async()
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        await self._close_async(describe(error), None)


def publish(
    stream: str,
    *,
    wait: int | None = None,
    live: bool = False,
    max_rows: int | Mapping[str, int] | None = None,
    max_metadata: Mapping[str, int] | None = None,
    kind: str | None = None,
    attrs: Mapping[str, str] | None = None,
    rate: Fraction | float | None = None,
    clock: Literal["realtime", "tai", "device"] | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    grace: float | None = None,
    **options: Unpack[Options],
) -> Publisher:
    """Connect to NATS. The stream is announced when the first array is sent.

    In a running event loop it connects in the background, and `async with` waits for that.

    Args:
        stream: Its name, such as "site.boxes".
        wait: Hold the first array until this many consumers have joined. By default 1, or 0 if live.
        live: If true, drop an array that finds no free slot, instead of waiting.
        max_rows: The most rows of every array, or of each part that is named. Their number may then vary, from 0,
            with no change of format.
        max_metadata: The most bytes of each metadata entry that is named. Any other entry gets room as it needs
            it, by a change of format.
        kind: What the frames mean, for Format.kind.
        attrs: For Format.attrs.
        rate: For Format.rate. It does not pace the stream.
        clock: The clock that capture times are read from.
        listen: The HOST[:PORT] on which the tcp link listens.
        advertise: The HOST[:PORT] that consumers dial, if that differs from listen.
        grace: Seconds after which a silent consumer is treated as lost.
        options: How to reach NATS, the ring's slots, and the link.
    """
    if isinstance(rate, float) and 0 < rate < 2**31:
        rate = Fraction(rate).limit_denominator(1001)
    own = {"wait": wait, "live": live, "kind": kind, "rate": rate, "clock": clock}
    link = {"listen": listen, "advertise": advertise, "grace": grace}
    pairs: list[tuple[str, object]] = [*own.items(), *link.items(), *options.items()]
    for key, value in (attrs or {}).items():
        if "=" in key:
            raise ValueError(f'the attribute {key!r}: a name cannot hold "="')
        pairs.append(("attr", f"{key}={value}"))
    for option, limits in (("max_rows", max_rows), ("max_metadata", max_metadata)):
        if isinstance(limits, Mapping):
            pairs += [(option, f"{checked_name(name)}={n}") for name, n in limits.items()]
        else:
            pairs.append((option, limits))
    return Publisher(stream, pairs)
