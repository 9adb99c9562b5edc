"""Receiving a stream."""

import contextlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Self, Unpack

from ._end import End, Options, nanoseconds
from ._failure import describe_for_producer, uncaught
from ._native import Frame, Receiver

_LEAVE_WITHIN = 5.0  # seconds


@dataclass(frozen=True, kw_only=True)
class Format:
    """What a stream's frames mean. A frame's own shape and dtype are those of its array."""

    kind: str
    """Such as "video" or "radar". It is empty for plain data."""
    dtype: str
    shape: tuple[int, ...]
    """The shape of a full frame."""
    rate: Fraction | None
    """Frames a second."""
    clock: str
    """The clock that capture times are read from: "realtime", "tai" or "device"."""
    attrs: Mapping[str, str]
    """Further properties that depend on the kind, such as a pixel layout."""


@dataclass(frozen=True, kw_only=True)
class Path:
    """How a subscription's bytes travel."""

    link: str
    """One of "local", "rdma" and "tcp"."""
    producer: str
    """How the link accesses the producer's ring: "host", "ipc", "dmabuf", "peermem" or "staged"."""
    consumer: str
    """The same for the consumer's ring."""
    zero_copy: bool
    encrypted: bool
    """Whether the frames are sent over TLS, which only the tcp link can do."""
    why: str
    """Why each better path was not used."""


def _parse_format(text: str) -> Format:
    f = json.loads(text)
    return Format(
        kind=f.get("kind", ""),
        dtype=f["type"],
        shape=tuple(f["shape"]),
        rate=Fraction(f["rate"]["num"], f["rate"]["den"]) if "rate" in f else None,
        clock=f.get("clock", "realtime"),
        attrs=f.get("attrs", {}),
    )


class Subscription(Receiver):
    """An iterator over a stream's frames, from subscribe(). Threads may share it."""

    def __init__(self, name: str, options: Mapping[str, object], *, any_stream: bool) -> None:
        self._end = End(self, name, options.items(), publishing=False)
        super().__init__(self._end.handle, any_stream, _parse_format)
        self._earlier_error = sys.exception()  # already being handled, so it is not this stream's failure

    def receive(self, timeout: float | None = None) -> Frame:
        """Return the next frame. Raise TimeoutError after timeout seconds, and EOFError at the end.

        If a lossless subscription did not get every frame, the end is a FramesMissingError instead.
        """
        return self._receive(nanoseconds(timeout))

    @property
    def path(self) -> Path | None:
        """The newest connection's path, or None before the first."""
        p = self.report()["path"]
        if p is None:
            return None
        return Path(**p)

    @property
    def dropped(self) -> dict[str, int]:
        """How many frames this consumer has missed, by cause."""
        return dict(self.report()["dropped"])

    def report(self) -> dict[str, Any]:
        """Return what the consumer command's --report writes. It works after close() too."""
        return self._end.report()

    def close(self) -> None:
        """Leave the stream, and end the iteration in every thread. Frames and arrays stay valid.

        Within an except block, or a finally block after an exception, the producer is told of a failure.
        """
        error = sys.exception()
        self._close(uncaught() if error is None or error is self._earlier_error else error)

    def _close(self, error: BaseException | None) -> None:
        with contextlib.suppress(TimeoutError):  # the producer will evict this consumer
            self._end.close(describe_for_producer(error), _LEAVE_WITHIN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)


def subscribe(
    stream: str,
    *,
    gpu: int | None = None,
    policy: Literal["lossless", "drop", "latest"] | None = None,
    group: str | None = None,
    follow: bool = False,
    frames: int | None = None,
    fence: Literal["gpu", "stream"] = "gpu",
    **options: Unpack[Options],
) -> Subscription:
    """Connect to NATS, and join a stream as soon as it has a producer.

    Args:
        stream: Its name, such as "site.cam0".
        gpu: The index of the GPU for the ring. By default the ring is in host memory.
        policy: What happens when this consumer falls behind. By default "drop" for a live source,
            and otherwise "lossless".
        group: Share the frames with the other consumers that give this name.
        follow: Wait for the next producer, instead of ending with this one.
        frames: End after this many.
        fence: Which GPU work must finish before a released slot is reused. "gpu" waits for all work
            enqueued so far. "stream" waits only for each stream that was current in a from_dlpack
            of the frame. A frame whose address was read always waits for the whole GPU.
        options: How to reach NATS, the ring's slots, and the link.
    """
    if fence not in ("gpu", "stream"):
        raise ValueError(f"fence={fence}: choose gpu or stream")
    own = {"gpu": gpu, "policy": policy, "group": group, "follow": follow, "frames": frames}
    return Subscription(stream, {**own, **options}, any_stream=fence == "gpu")
