"""Frame.__dlpack__, and the structs behind it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, ROOT, assert_no_frame_comes, missing, pattern

import penstock


@pytest.fixture
def frames(stream):
    """One slot, so the next frame comes only when this one is released."""
    stream.pattern()
    with penstock.subscribe(stream.name, slots=1) as subscription:
        yield subscription


@pytest.mark.parametrize(("max_version", "name"), [(None, '"dltensor"'), ((1, 1), '"dltensor_versioned"')])
def test_an_unused_capsule_keeps_the_slot_until_it_goes(frames, max_version, name):
    capsule = next(frames).__dlpack__(max_version=max_version)
    assert name in repr(capsule)
    assert_no_frame_comes(frames)
    del capsule
    assert frames.receive(PATIENCE).sequence == 1


def test_a_library_from_before_dlpack_1_is_served(frames):
    class Old:
        def __dlpack__(self, stream=None):
            return next(frames).__dlpack__(stream=stream)

    for n in range(2):
        np.testing.assert_array_equal(np.from_dlpack(Old()), pattern(n, 4096))


def test_a_copy_is_writable_and_keeps_no_slot(frames):
    copy = np.from_dlpack(next(frames), copy=True)
    assert next(frames).sequence == 1
    assert copy.flags.writeable
    np.testing.assert_array_equal(copy, pattern(0, 4096))


def test_a_released_frame_keeps_only_its_attributes(frames):
    frame = next(frames)
    frame.release()
    frame.release()
    assert next(frames).sequence == 1
    assert repr(frame) == "<penstock.Frame 0: uint8(4096,) in host, released>"
    with pytest.raises(BufferError, match="frame 0 has been released"):
        np.from_dlpack(frame)
    with pytest.raises(BufferError, match="frame 0 has been released"):
        _ = frame.address


def test_bad_requests_are_refused(frames):
    frame = next(frames)
    with pytest.raises(ValueError, match="on the host, so give None"):
        frame.__dlpack__(stream=1)
    with pytest.raises(BufferError, match="cannot move"):
        frame.__dlpack__(dl_device=(2, 0))
    with pytest.raises(TypeError, match="tuple of two integers"):
        frame.__dlpack__(max_version=1)


def test_the_structs_match_dlpacks_own_header():
    folders = [Path(prefix, "include") for prefix in (sys.base_prefix, "/usr")]
    header = next((h for folder in folders if (h := folder / "dlpack" / "dlpack.h").exists()), None)
    if not header:
        missing("tools", f"there is no dlpack/dlpack.h in {folders}")
    includes = ["-include", header, "-I", ROOT / "python" / "native"]
    subprocess.run(["cc", "-fsyntax-only", *includes, Path(__file__).with_name("dlpack_layout.c")], check=True)
