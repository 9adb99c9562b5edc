"""Receiving a stream."""

import contextlib
import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack

from ._end import End, Options, nanoseconds
from ._failure import describe_for_producer, uncaught
from ._format import parse_format
from ._native import Frame, Receiver, poll_fd

_LEAVE_WITHIN = 5.0  # seconds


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
    shared_ring: bool
    """Whether the frames are the producer's own slots, read in place."""
    encrypted: bool
    """Whether the frames are sent over TLS, which only the tcp link can do."""
    why: str
    """Why each better path was not used."""
    producer_nic: str = ""
    """The producer's port on an rdma link, such as "mlx5_0:1"."""
    consumer_nic: str = ""
    """The same for the consumer."""


class Subscription(Receiver):
    """A plain and asynchronous iterator over frames, from subscribe(). Threads and tasks can share it."""

    def __init__(self, name: str, options: Mapping[str, object], *, any_stream: bool) -> None:
        self._end = End(self, name, options.items(), publishing=False)
        super().__init__(self._end.handle, any_stream, parse_format)
        self._fd: int | None = None
        self._earlier_error = sys.exception()  # already being handled, so it is not this stream's failure

    def receive(self, timeout: float | None = None) -> Frame:
        """Return the next frame. Raise TimeoutError after timeout seconds, and EOFError at the end.

        If a lossless subscription did not get every frame, the end is a FramesMissingError instead.
        """
        return self._receive(nanoseconds(timeout))

    async def receive_async(self, timeout: float | None = None) -> Frame:
        """Like receive(), for asyncio. If it is cancelled or times out, the frame is left for the next call."""
        return await self._end.turns.take(lambda: self._receive(0), nanoseconds(timeout))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        try:
            return await self.receive_async()
        except EOFError:
            raise StopAsyncIteration from None

    def fileno(self) -> int:
        """Return a descriptor that is readable while receive(0) would return a frame, or raise EOFError or an Error.

        Only wait on it. It stays open, and after close() readable, for as long as this object exists.
        """
        if self._fd is None:
            self._fd = fd = poll_fd(self._end.handle)
            weakref.finalize(self, os.close, fd)
        return self._fd

    @property
    def path(self) -> Path | None:
        """The newest connection's path, or None before the first. For a pattern, the report has each stream's."""
        p = self.report().get("path")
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
        self._close(self._current_error())

    async def aclose(self) -> None:
        """Like close(), for asyncio."""
        await self.__aexit__(None, self._current_error(), None)

    def _current_error(self) -> BaseException | None:
        error = sys.exception()
        return uncaught() if error is None or error is self._earlier_error else error

    def _close(self, error: BaseException | None) -> None:
        with contextlib.suppress(TimeoutError):  # the producer will evict this consumer
            self._end.close(describe_for_producer(error), _LEAVE_WITHIN)

    def __enter__(self) -> Self:
        self._end.wait_open()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    async def __aenter__(self) -> Self:
        await self._end.wait_open_async()
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with contextlib.suppress(TimeoutError):
            await self._end.close_async(describe_for_producer(error), _LEAVE_WITHIN)


def subscribe(
    stream: str,
    *,
    gpu: int | None = None,
    policy: Literal["lossless", "drop", "latest"] | None = None,
    group: str | None = None,
    follow: bool = False,
    shared_ring: bool = False,
    frames: int | None = None,
    wait: int | None = None,
    process: str | None = None,
    fence: Literal["gpu", "stream"] = "gpu",
    **options: Unpack[Options],
) -> Subscription:
    """Connect to NATS, and join a stream as soon as it has a producer.

    In a running event loop it connects in the background, and `async with` waits for that.

    Args:
        stream: Its name, such as "site.cam0", or a pattern, such as "site.cam.*". The frames of all the streams that
            match then come in turn.
        gpu: The index of the GPU for the ring. By default the ring is in host memory.
        policy: What happens when this consumer falls behind. By default "drop" for a live source,
            and otherwise "lossless".
        group: Share the frames with the other consumers that give this name. With a pattern, share whole streams.
        follow: Wait for the next producer, instead of ending with this one. With a pattern, also wait when no
            stream is left.
        shared_ring: On the producer's host, read its own slots, with no copy. Each frame that is held keeps one of
            them, and writing to a frame crashes the process or faults the GPU. `path.why` says why if it cannot share.
        frames: End after this many.
        wait: With a pattern, start when this many streams have joined.
        process: Stages for the frames to pass through, as in the consumer command's --process, such as
            "rgb:640x360:float16,batch:32:wait=20ms". With a pattern, those before batch run for each stream.
        fence: Which GPU work must finish before a released slot is reused. "gpu" waits for all work
            enqueued so far. "stream" waits only for each stream that was current in a from_dlpack
            of the frame. A frame whose address was read always waits for the whole GPU.
        options: How to reach NATS, the ring's slots, and the link.
    """
    if fence not in ("gpu", "stream"):
        raise ValueError(f"fence={fence}: choose gpu or stream")
    own = {"gpu": gpu, "policy": policy, "group": group, "follow": follow, "frames": frames, "wait": wait}
    own |= {"shared_ring": shared_ring, "process": process}
    return Subscription(stream, {**own, **options}, any_stream=fence == "gpu")
