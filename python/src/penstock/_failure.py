"""Detects whether the program has failed, for a stream that is not used in a with block.

A clean end tells consumers that the stream is complete. So when in doubt, this module reports a failure.
"""

import dis
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType

_COLLECTED = "its publisher was dropped without close(), perhaps by an exception: use it in a with block"

# The last uncaught exception of any thread. Each gets a new list, so that a publisher can tell by identity whether
# there has been one since it was opened.
_thread_failure = [""]


def describe(error: BaseException | None) -> str:
    """Return the text with which consumers fail, or "" if this is no failure."""
    if error is None or isinstance(error, SystemExit) and not error.code:
        return ""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def describe_for_producer(error: BaseException | None) -> str:
    """Return the text with which a subscription fails. Ctrl-C and a closed generator are not failures."""
    return describe(error) if isinstance(error, Exception | SystemExit) else ""


def uncaught() -> BaseException | None:
    """Return the exception that ended the main thread, if that thread is now running the exit handlers."""
    main = threading.main_thread()
    if threading.current_thread() is not main or main.is_alive() or hasattr(sys, "ps1"):  # ps1: an interactive session
        return None
    return getattr(sys, "last_exc", None) or getattr(sys, "last_value", None)


def _note_thread_failure(hook: Callable[[threading.ExceptHookArgs], object], args: threading.ExceptHookArgs) -> None:
    global _thread_failure
    if text := describe(args.exc_value):
        _thread_failure = [text]
    hook(args)


def _calls(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """Return the call stack, outermost first. It keeps no frame object, so it keeps no variable alive."""
    calls = []
    while frame is not None:
        calls.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return calls[::-1]


class FailureDetector:
    """Records the program's state when a publisher is opened, to compare with when it is collected."""

    def __init__(self) -> None:
        if getattr(threading.excepthook, "func", None) is not _note_thread_failure:
            threading.excepthook = functools.partial(_note_thread_failure, threading.excepthook)
        self._thread_failure = _thread_failure
        self._calls = _calls(inspect.currentframe())

    def failure(self, dropped_in: FrameType | None) -> str | None:
        """Return why an unclosed publisher failed, "" if it did not, or None if the exit status must decide.

        Args:
            dropped_in: The stack frame that was running when the publisher was collected, or None if Python is exiting.
        """
        if _thread_failure is not self._thread_failure:
            return _thread_failure[0]
        if dropped_in is None:
            return describe(uncaught()) or None
        return "" if self._dropped_normally(dropped_in) else _COLLECTED

    def _dropped_normally(self, frame: FrameType) -> bool:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("DELETE_"):
            return sys.exception() is None
        # A function that returns drops its variables while its caller is still at the call. After an
        # exception the traceback keeps them until the handler has run. A generator's variables go at once in
        # either case, so the two cannot be told apart there.
        calls = _calls(frame)
        before, after = self._calls[: len(calls)], self._calls[len(calls) :]
        return calls == before and bool(after) and not after[0][0].co_flags & inspect.CO_GENERATOR
