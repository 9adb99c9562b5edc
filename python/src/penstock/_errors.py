"""The exceptions, and the C library's results that they stand for."""


class Error(Exception):
    """A stream failed. A bad argument is a ValueError or a TypeError instead."""

    __module__ = "penstock"


class FramesMissingError(Error):
    """The stream has ended, but frames that should have been kept are missing. The report counts them."""

    __module__ = "penstock"


class NoGPUError(Error):
    """There is no NVIDIA driver, or no device."""

    __module__ = "penstock"


class NoPathError(Error):
    """The link, NIC or zero-copy path that one end asked for is unavailable."""

    __module__ = "penstock"


class ProducerLostError(Error):
    """The producer failed, or vanished without ending the stream."""

    __module__ = "penstock"


class SlotsHeldError(Error):
    """Frames or their arrays hold every slot. The subscription continues once one is released."""

    __module__ = "penstock"


_ERRORS: dict[int, type[Exception]] = {
    -2: ValueError,
    -3: NoGPUError,
    -4: NoPathError,
    -5: ProducerLostError,
    -6: SlotsHeldError,
    -7: FramesMissingError,
}


def for_result(result: int, text: bytes) -> Exception:
    """Return the exception for one of penstock.h's results."""
    if result == 1:
        return EOFError("the stream has ended")
    if result == 2:
        return TimeoutError("the timeout has passed")
    return _ERRORS.get(result, Error)(text.decode(errors="replace"))
