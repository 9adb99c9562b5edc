"""Fences and contexts, with a mock in place of the CUDA driver. test_gpu.py has the same on a real GPU."""

import subprocess

import pytest
from support import ROOT

BUSY_STREAM = 7


@pytest.fixture(autouse=True)
def mock_driver(tmp_path, monkeypatch):
    source = ROOT / "internal" / "driver" / "cuda" / "testdata" / "libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("fence", "use", "waits"),
    [
        ("gpu", "frame.address", True),
        ("stream", "frame.address", True),
        ("stream", "frame.__dlpack__(stream=8), frame.address", True),
        ("gpu", "frame.__dlpack__(stream=8)", True),
        ("stream", f"frame.__dlpack__(stream={BUSY_STREAM})", True),
        ("stream", "frame.__dlpack__(stream=-1)", True),
        ("stream", "frame.__dlpack__(stream=8)", False),
        ("gpu", "frame.sequence", False),
    ],
)
def test_a_slot_waits_for_work_that_may_read_it(stream, fence, use, waits):
    stream.pattern()
    stream.python(f"""
        import ctypes
        busy = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "mock_busy")
        with penstock.subscribe(NAME, gpu=0, link="tcp", slots=1, fence={fence!r}) as frames:
            frame = next(frames)
            busy.value = 1
            {use}
            frame.release()
            if {waits}:
                try:
                    raise SystemExit(f"the slot was refilled with {{frames.receive(0.2)}}")
                except TimeoutError:
                    busy.value = 0
            assert next(frames).sequence == 1
    """).finish()


def test_a_release_in_c_that_names_no_stream_waits_for_all(stream):
    stream.pattern()
    stream.python("""
        import ctypes as c
        busy = c.c_int.in_dll(c.CDLL("libcuda.so.1"), "mock_busy")
        lib, handle, frame = c.CDLL(penstock.__path__[0] + "/libpenstock.so"), c.c_uint64(), (c.c_size_t * 128)(1024)
        options = (c.c_char_p * 4)(b"gpu=0", b"link=tcp", b"slots=1", None)
        OK, TIMEOUT, FOREVER = 0, 2, c.c_int64(-1)
        assert lib.penstock_subscribe(NAME.encode(), options, c.byref(handle)) == OK
        assert lib.penstock_receive(handle, frame, FOREVER) == OK
        busy.value = 1
        assert lib.penstock_release(frame, None, c.c_size_t(0)) == OK
        assert lib.penstock_receive(handle, frame, c.c_int64(200_000_000)) == TIMEOUT
        busy.value = 0
        assert lib.penstock_receive(handle, frame, FOREVER) == OK
    """).finish()


def test_a_thread_with_no_context_is_left_with_none(stream):
    stream.pattern()
    stream.python("""
        import ctypes
        context = ctypes.c_void_p()
        with penstock.subscribe(NAME, gpu=3, link="tcp") as frames:
            next(frames).__dlpack__()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        assert context.value is None, context
    """).finish()
