"""Parts, rows that vary, named metadata and identity."""

import contextlib
import re

import numpy as np
import pytest
from support import PATIENCE, assert_no_frame_comes

import penstock

TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def detections(n):
    return {"boxes": np.arange(4 * n, dtype=np.float32).reshape(n, 4), "scores": np.arange(n, dtype=np.float16)}


def assert_parts(frame, want):
    assert sorted(frame.keys()) == sorted(want)
    for name, array in want.items():
        np.testing.assert_array_equal(np.from_dlpack(frame[name]), array, strict=True)


@pytest.fixture
def pipe(stream):
    """Opens a stream, and returns a function that sends a frame and receives it."""
    with contextlib.ExitStack() as ends:

        def open_pipe(suffix="", **options):
            frames = ends.enter_context(penstock.subscribe(stream.name + suffix, slots=8, link=options.get("link")))
            out = ends.enter_context(penstock.publish(stream.name + suffix, **options))

            def send(arrays, **header):
                out.send(arrays, **header)
                return frames.receive(PATIENCE)

            return send

        yield open_pipe


@pytest.mark.parametrize("link", ["local", "tcp"])
def test_rows_vary_and_parts_are_absent_with_one_format(pipe, link):
    send = pipe(max_rows=100, link=link)
    first = send({**detections(0), "count": np.int32(0)})
    assert_parts(first, {**detections(0), "count": np.zeros(1, np.int32)})
    assert {name: (f.dtype, f.shape, f.variable_rows) for name, f in first.format.parts.items()} == {
        "boxes": ("float32", (100, 4), True),
        "scores": ("float16", (100,), True),
        "count": ("int32", (1,), False),
    }
    scores = detections(3)["scores"]
    for sent, want in [
        *((detections(n), detections(n)) for n in (1, 100, 0, 7)),
        ({"scores": scores[::-1], "boxes": None}, {"scores": scores[::-1]}),
        ({"boxes": np.array([])}, {"boxes": np.zeros((0, 4), np.float32)}),
        ({}, {}),
    ]:
        frame = send(sent)
        assert_parts(frame, want)
        assert frame.format is first.format


def test_a_single_array_has_rows_that_vary_too(pipe):
    send = pipe(max_rows=5)
    frames = [send(np.ones((n, 2))) for n in (0, 5, 2)]
    assert [frame.shape for frame in frames] == [(0, 2), (5, 2), (2, 2)]
    assert all(frame.format is frames[0].format for frame in frames)
    assert (frames[0].format.shape, frames[0].format.variable_rows, frames[0].format.parts) == ((5, 2), True, {})


def test_a_new_part_changes_the_format_once(pipe):
    send = pipe(max_rows={"boxes": 9})
    mask, boxes = np.eye(20, dtype=bool), detections(2)["boxes"]
    frames = [send(arrays) for arrays in ({"boxes": boxes}, {"mask": mask}, {"boxes": boxes}, {"mask": mask})]
    assert [frame.keys() for frame in frames] == [["boxes"], ["mask"]] * 2
    assert frames[0].format is not frames[1].format is frames[2].format is frames[3].format
    assert [f.shape for f in frames[3].format.parts.values()] == [(9, 4), (20, 20)]
    assert_parts(frames[3], {"mask": mask})


def test_parts_that_keep_changing_their_names_never_run_out(pipe):
    send = pipe()
    for round in range(3):
        arrays = {f"{round}.{n}": np.array([n]) for n in range(40)}
        assert_parts(send(arrays), arrays)


def test_a_frame_with_parts_is_a_mapping_and_still_bytes(pipe):
    frame = pipe(max_rows=10)(detections(2))
    assert (len(frame), list(frame), list(dict(frame))) == (2, ["boxes", "scores"], ["boxes", "scores"])
    assert [part.shape for part in frame.values()] == [(2, 4), (2,)]
    assert ("boxes" in frame, "mask" in frame, 0 in frame, frame.get("mask", 5)) == (True, False, False, 5)
    with pytest.raises(KeyError, match="mask"):
        frame["mask"]
    with pytest.raises(TypeError, match="use from_dlpack"):
        frame[0]
    scores = frame.get("scores")
    assert (scores.dtype, scores.nbytes, scores.gpu, scores.format.shape) == ("float16", 4, None, (10,))
    assert (scores.address - frame.address, np.from_dlpack(scores).ctypes.data) == (256, scores.address)
    assert not np.from_dlpack(scores).flags.writeable
    assert np.from_dlpack(frame)[256:].tobytes() == detections(2)["scores"].tobytes()
    assert_parts(pipe(".relay")(frame), detections(2))


def test_a_plain_frame_is_true_and_has_no_parts(pipe):
    frame = pipe()(np.zeros(0))
    assert (bool(frame), frame.keys(), frame.items, frame.named_metadata) == (True, [], (), {})


@pytest.mark.parametrize("keep", [lambda part: part, np.from_dlpack], ids=["part", "array"])
def test_a_part_keeps_the_slot(stream, keep):
    with penstock.subscribe(stream.name, slots=1) as frames, penstock.publish(stream.name) as out:
        out.send(detections(3))
        out.send(detections(2))
        frame = next(frames)
        kept = keep(frame["scores"])
        frame.release()
        with pytest.raises(BufferError, match="has been released"):
            frame["boxes"]
        assert_no_frame_comes(frames)
        assert (np.from_dlpack(kept).tolist(), frame.keys()) == ([0, 1, 2], ["boxes", "scores"])
        del kept
        assert_parts(frames.receive(PATIENCE), detections(2))


@pytest.mark.parametrize(
    ("arrays", "header", "error", "text"),
    [
        (detections(4), {}, ValueError, '4 rows in the part "boxes", but max_rows is 3'),
        (np.zeros(4), {}, ValueError, "4 rows, but max_rows is 3"),
        ({"a/b": np.zeros(1)}, {}, ValueError, 'the part "a/b": a name must be'),
        ({"": np.zeros(1)}, {}, ValueError, "cannot be empty"),
        ({1: np.zeros(1)}, {}, TypeError, "must be a str"),
        ({"boxes": [1]}, {}, TypeError, "cannot send a list"),
        ({"boxes": np.zeros((1, 0))}, {}, ValueError, 'the part "boxes": the shape [1 0]'),
        ({str(n): np.zeros(1) for n in range(65)}, {}, ValueError, "65 parts: the limit is 64"),
        (detections(1), {"named_metadata": {"a": bytes(65537)}}, ValueError, "the limit is 64 KiB"),
        (detections(1), {"named_metadata": dict.fromkeys("ab", bytes(40000))}, ValueError, "the limit is 64 KiB"),
        (detections(1), {"named_metadata": {"tag": bytes(9)}}, ValueError, '"tag", but max_metadata is 8'),
        (detections(1), {"named_metadata": {"a": "text"}}, TypeError, "'a' is a str: encode it"),
        (detections(1), {"like": np.zeros(1)}, TypeError, "like is a ndarray"),
    ],
)
def test_a_bad_frame_sends_nothing_and_harms_nothing(pipe, arrays, header, error, text):
    send = pipe(max_rows=3, max_metadata={"tag": 8})
    before = send(detections(1))
    with pytest.raises(error, match=re.escape(text)):
        send(arrays, **header)
    after = send(detections(3))
    assert_parts(after, detections(3))
    assert (after.sequence, after.format is before.format) == (1, True)


def test_what_cannot_give_a_format_is_refused(pipe):
    send = pipe(max_rows={"boxes": 3})
    with pytest.raises(ValueError, match="a frame with no parts"):
        send({})
    with pytest.raises(ValueError, match="max_rows names parts"):
        send(np.zeros(1))
    with pytest.raises(ValueError, match='max_rows names the part "boxs", which the frame lacks'):
        pipe(".misspelt", max_rows={"boxs": 3})(detections(9))
    with pytest.raises(ValueError, match="max_rows=0: give a whole number from 1"):
        pipe(".other", max_rows=0)
    assert send(detections(1)).sequence == 0


def test_named_metadata_grows_to_its_limit_with_few_formats(pipe):
    send, rng, formats = pipe(), np.random.default_rng(1), {}
    for size in range(1, 60_000, 499):
        entries = {"größe": rng.bytes(size), "tag": b"\0"}
        frame = send(np.zeros(1), named_metadata=entries, metadata=b"own")
        assert (frame.named_metadata, frame.metadata) == (entries, b"own")
        formats[id(frame.format)] = frame.format
    assert len(formats) <= 10
    assert len(send(np.zeros(1), named_metadata={"all": bytearray(65536)}).named_metadata["all"]) == 65536
    assert send(np.zeros(1)).named_metadata == {}


def test_declared_metadata_never_changes_the_format(pipe):
    send = pipe(max_metadata={"note": 5000})
    assert send(np.zeros(1)).format is send(np.zeros(1), named_metadata={"note": bytes(5000)}).format


def test_a_restarted_producer_has_a_new_epoch(stream):
    identities = []
    with penstock.subscribe(stream.name, follow=True) as frames:
        for _ in range(2):
            producer = stream.pattern("--frames", 1)
            frame = next(frames)
            identities.append((frame.stream, frame.sequence, frame.epoch))
            producer.finish()
    assert identities[0][:2] == identities[1][:2] == (stream.name, 0)
    assert 0 < identities[0][2] < identities[1][2]


def test_like_passes_on_a_released_frame_and_keywords_override_it(pipe, stream):
    header = {"epoch": 77, "sequence": 41, "captured_ns": 0, "ingested_ns": 10**18, "metadata": b"own"}
    header["named_metadata"] = {"lens": b"wide", "gain": b"2"}
    source = pipe(clock="tai")(np.zeros(1), traceparent=TRACEPARENT, flags=penstock.Flags.PADDED, **header)
    source.release()
    send = pipe(".result")

    result = send(detections(1), like=source)
    assert {name: getattr(result, name) for name in header} == header
    assert (result.stream, result.format.clock, result.flags) == (f"{stream.name}.result", "tai", 0)
    assert result.traceparent.split("-")[1] == TRACEPARENT.split("-")[1]

    own = {"sequence": 0, "captured_ns": 5, "metadata": b""}
    result = send(detections(1), like=source, traceparent="", named_metadata={"gain": b"", "model": b"v2"}, **own)
    assert {name: getattr(result, name) for name in own} == own
    assert (result.epoch, result.clock, result.traceparent) == (77, "realtime", None)
    assert result.named_metadata == {"lens": b"wide", "model": b"v2"}


@pytest.mark.parametrize("parts", [False, True])
def test_a_batch_has_items_that_results_can_be_like(pipe, stream, parts):
    stream.start("combine", f"{stream.name}.batch", f"{stream.name}.in")
    with penstock.subscribe(f"{stream.name}.batch") as batches:
        with penstock.publish(f"{stream.name}.in", max_rows=5, max_metadata={"n": 1}, clock="device") as out:
            for n, rows in enumerate((2, 0, 5)):
                arrays = {**detections(rows), "scores": None if n else np.zeros(1)}
                header = {"epoch": 7, "sequence": 10 + n, "captured_ns": n, "traceparent": TRACEPARENT if n else None}
                header |= {"metadata": b"x" * n, "named_metadata": {"n": bytes([n])}}
                out.send(arrays if parts else arrays["boxes"], **header)
        batch = next(batches)
    assert (batch["boxes"] if parts else batch).shape == (3, 5, 4)
    batch.release()
    assert [(item.index, item.rows) for item in batch.items] == [(0, 2), (1, 0), (2, 5)]
    want = [{"boxes": 2, "scores": 1}, {"boxes": 0}, {"boxes": 5}] if parts else [{}] * 3
    assert [item.part_rows for item in batch.items] == want
    send = pipe()
    for n, item in enumerate(batch.items):
        assert item.stream == f"{stream.name}.in"
        result = send(np.zeros(1), like=item)
        assert result.ingested_ns == item.ingested_ns
        for got in (item, result):
            assert (got.epoch, got.sequence, got.captured_ns, got.clock) == (7, 10 + n, n, "device")
            assert (got.metadata, got.named_metadata) == (b"x" * n, {"n": bytes([n])})
            assert n == 0 or got.traceparent.split("-")[1] == TRACEPARENT.split("-")[1]


def test_an_aligned_frame_has_parts_and_items_and_is_still_bytes(stream):
    camera, radar = f"{stream.name}.camera", f"{stream.name}.radar"
    stream.start("combine", stream.name, camera, radar)
    picture = np.arange(6, dtype=np.uint8).reshape(2, 3)
    with penstock.subscribe(stream.name) as frames:
        with penstock.publish(camera) as pictures, penstock.publish(radar, max_rows=9) as targets:
            pictures.send(picture, captured_ns=10**9)
            targets.send(detections(4), captured_ns=10**9)
            frame = next(frames)
        assert list(frames) == []
    assert_parts(frame, {camera: picture, **{f"{radar}.{name}": array for name, array in detections(4).items()}})
    assert [(item.index, item.stream, item.rows) for item in frame.items] == [(0, camera, 2), (1, radar, 4)]
    assert np.from_dlpack(frame)[:6].tolist() == [0, 1, 2, 3, 4, 5]
