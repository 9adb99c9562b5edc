"""Sending a stream."""

import contextlib
import operator
import sys
import time
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, Protocol, Self, Unpack

from . import _native
from ._end import FAIL_WITHIN, End, Options, nanoseconds
from ._errors import Error
from ._failure import describe, uncaught

_NOW = -1  # PENSTOCK_NOW
_NEXT_SEQUENCE = 2**64 - 1
_CUDA_DEVICES = (2, 13)  # DLPack's numbers for device and managed memory
_LEGACY_STREAM = 1
_TRACEPARENT_LENGTH = 55


class Array(Protocol):
    """Anything that DLPack can export."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[Any, int]: ...


def _capsule(array: Array) -> object:
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"cannot send a {type(array).__name__}: make it an array with __dlpack__, such as NumPy's")
    stream = _LEGACY_STREAM if array.__dlpack_device__()[0] in _CUDA_DEVICES else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # the array library predates DLPack 1
        return array.__dlpack__(stream=stream)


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


class Publisher:
    """The sending end of a stream, from publish(). Threads may share it."""

    def __init__(self, name: str, options: Iterable[tuple[str, object]]) -> None:
        self._end = End(self, name, options, publishing=True)
        self._earlier_error = sys.exception()  # already being handled, so it is not this stream's failure

    def send(
        self,
        array: Array,
        *,
        sequence: int | None = None,
        captured_ns: int | None = None,
        ingested_ns: int | None = None,
        traceparent: str | None = None,
        flags: int = 0,
        metadata: bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """Copy an array into a slot, and send that. On return the array may be changed.

        The first array gives the stream its type, shape and memory, and waits for the consumers. A
        later one may have fewer rows. Any other change starts a new format, which is slow.

        Args:
            array: Any DLPack array, on the host or a CUDA GPU.
            sequence: By default one more than the last, from 0.
            captured_ns: The capture time; by default now. For a recording it may count from 0.
            ingested_ns: The time from which latency is measured. A relay should pass on that of the frame it
                received. By default it is captured_ns if that is recent, and otherwise now.
            traceparent: The W3C trace context to continue.
            flags: The high 16 bits are yours.
            metadata: Up to 64 bytes.
            timeout: Seconds to wait for consumers and a slot. After TimeoutError nothing was sent.
        """
        if traceparent and len(traceparent) != _TRACEPARENT_LENGTH:
            raise ValueError(f"the traceparent {traceparent!r} is not of the form 00-TRACE-SPAN-FLAGS")
        _native.send(
            self._end.handle,
            _capsule(array),
            _NEXT_SEQUENCE if sequence is None else _unsigned("sequence", sequence, _NEXT_SEQUENCE),
            *_times(captured_ns, ingested_ns),
            _unsigned("flags", flags, 2**32),
            metadata,
            traceparent or "",
            nanoseconds(timeout),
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
        error = sys.exception()
        if error is None or error is self._earlier_error:
            self._close(describe(uncaught()), timeout)
        else:
            self._close(describe(error), timeout)

    def _close(self, failure: str, timeout: float | None) -> None:
        if not failure:
            self._end.close("", timeout)
            return
        with contextlib.suppress(TimeoutError, Error):  # these would hide the original exception
            self._end.close(failure, FAIL_WITHIN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(describe(error), None)


def publish(
    stream: str,
    *,
    wait: int | None = None,
    live: bool = False,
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

    Args:
        stream: Its name, such as "site.boxes".
        wait: Hold the first array until this many consumers have joined. By default 1, or 0 if live.
        live: If true, drop an array that finds no free slot, instead of waiting.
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
    return Publisher(stream, pairs)
