"""From NumPy to a Go consumer, or to Python."""

import re
import subprocess
import time
from fractions import Fraction

import numpy as np
import pytest
from support import PATIENCE, pattern

import penstock

CUBE = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def round_trip(stream, arrays):
    with penstock.subscribe(stream.name, slots=len(arrays) + 1) as frames:
        with penstock.publish(stream.name) as out:
            got = []
            for array in arrays:
                out.send(array)
                got.append(np.from_dlpack(next(frames)))
        assert list(frames) == []
    return got


@pytest.mark.parametrize("link", ["local", "tcp"])
def test_arrays_reach_a_go_consumer(stream, tmp_path, link):
    arrays = np.random.default_rng(1).random((50, 6, 7), np.float32)
    consumer = stream.consumer(tmp_path / "out.npy")
    reused = np.empty_like(arrays[0])
    with penstock.publish(stream.name, link=link) as out:
        for array in arrays:
            reused[:] = array
            out.send(reused)
    assert consumer.report()["path"]["link"] == link
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), arrays, strict=True)
    assert (out.report()["frames"], out.dropped) == (50, {})


def test_a_go_consumer_verifies_every_byte_and_number(stream):
    consumer = stream.consumer("--verify")
    with penstock.publish(stream.name, kind="pattern", attrs={"verifiable": "true"}) as out:
        for n in range(7, 27):
            out.send(pattern(n, 1 << 20), sequence=7 if n == 7 else None)
    assert consumer.report()["frames"] == 20


def test_every_type_survives(stream):
    arrays = [CUBE.astype(code) for code in "u1 i1 u2 i2 u4 i4 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
    for got, want in zip(round_trip(stream, arrays), arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_every_layout_survives(stream):
    arrays = [CUBE, CUBE[:2], CUBE[:0], CUBE[::-1], CUBE.T, CUBE[:, ::2, 1:], np.broadcast_to(CUBE[0, 0], (2, 5))]
    for got, want in zip(round_trip(stream, arrays), arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_read_only_array_is_sent_from_a_numpy_before_dlpack_1(stream):
    class Old(np.ndarray):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream=stream)

    array = CUBE[::-1, 1:].view(Old)
    array.flags.writeable = False
    with pytest.raises(BufferError):  # as NumPy 1.24 does
        array.__dlpack__()
    np.testing.assert_array_equal(round_trip(stream, [array])[0], CUBE[::-1, 1:], strict=True)
    assert not array.flags.writeable


def test_a_scalar_is_one_element(stream):
    assert round_trip(stream, [np.array(2.5)])[0].tolist() == [2.5]


def test_attributes_survive(stream):
    meaning = {"kind": "boxes", "attrs": {"unit": "a=b"}, "clock": "tai"}
    with penstock.subscribe(stream.name) as frames, penstock.publish(stream.name, rate=30000 / 1001, **meaning) as out:
        out.send(CUBE, sequence=2**40, captured_ns=123, traceparent=TRACEPARENT, flags=1 << 16 | 1, metadata=b"\0x")
        out.send(CUBE)
        first, second = next(frames), next(frames)
    assert first.format == penstock.Format(dtype="int32", shape=(3, 4, 5), rate=Fraction(30000, 1001), **meaning)
    assert (first.sequence, first.captured_ns, first.flags, first.metadata) == (2**40, 123, 1 << 16 | 1, b"\0x")
    assert (first.incomplete, first.nbytes, first.dtype) == (True, 240, "int32")
    assert first.traceparent.split("-")[1] == TRACEPARENT.split("-")[1]
    assert (second.sequence, second.traceparent, second.incomplete, second.metadata) == (2**40 + 1, None, False, b"")


def test_a_frame_has_two_times(stream):
    began = time.time_ns()
    earlier = began - 10**9
    with penstock.subscribe(stream.name) as frames, penstock.publish(stream.name) as out:

        def times(**given):
            out.send(CUBE, **given)
            frame = next(frames)
            return [("now" if began < t < time.time_ns() else t) for t in (frame.captured_ns, frame.ingested_ns)]

        assert times() == ["now", "now"]
        assert times(captured_ns=0) == [0, "now"]
        assert times(captured_ns=earlier) == [earlier, earlier]
        assert times(captured_ns=0, ingested_ns=earlier) == [0, earlier]
        assert times(ingested_ns=earlier) == ["now", earlier]


def test_a_send_that_times_out_has_sent_nothing(stream):
    with penstock.publish(stream.name) as out:
        with pytest.raises(TimeoutError):
            out.send(CUBE, timeout=0.05)
        with penstock.subscribe(stream.name) as frames:
            out.send(CUBE + 1, timeout=PATIENCE)
            frame = next(frames)
    assert frame.sequence == 0
    np.testing.assert_array_equal(np.from_dlpack(frame), CUBE + 1)


def test_a_live_source_does_not_wait_for_a_consumer(stream):
    with penstock.publish(stream.name, live=True) as out:
        for _ in range(100):
            out.send(CUBE)
    assert sum(out.dropped.values()) == 100


def test_an_exception_fails_the_consumers_with_its_text(stream):
    consumer = stream.consumer(stderr=subprocess.STDOUT)
    with pytest.raises(KeyError), penstock.publish(stream.name) as out:  # noqa: PT012
        out.send(CUBE)
        raise KeyError("the camera fell")
    assert "KeyError: 'the camera fell'" in consumer.finish(1)


@pytest.mark.parametrize(
    ("array", "options", "error", "text"),
    [
        ([1, 2], {}, TypeError, "cannot send a list"),
        (np.zeros((2, 0)), {}, ValueError, "only the first dimension may be 0"),
        (np.zeros((1,) * 9), {}, ValueError, "9 dimensions: the limit is 8"),
        (np.broadcast_to(0.0, (2**20, 2**20)), {}, ValueError, "at most 1 GiB"),
        (CUBE, {"metadata": bytes(65)}, ValueError, "65 bytes of metadata: the limit is 64"),
        (CUBE, {"sequence": -1}, ValueError, "sequence=-1"),
        (CUBE, {"ingested_ns": 0}, ValueError, "ingested_ns=0"),
        (CUBE, {"traceparent": "x" * 55}, ValueError, "not of the form"),
        (CUBE, {"timeout": -1}, ValueError, "timeout=-1"),
    ],
)
def test_a_bad_array_is_refused_and_the_stream_goes_on(stream, array, options, error, text):
    with penstock.publish(stream.name, wait=0) as out:
        with pytest.raises(error, match=re.escape(text)):
            out.send(array, **options)
        out.send(CUBE)
    assert out.report()["frames"] == 1


def test_sending_after_closing_is_an_error(stream):
    out = penstock.publish(stream.name)
    out.close()
    out.close()
    with pytest.raises(ValueError, match="the stream is closed"):
        out.send(CUBE)
