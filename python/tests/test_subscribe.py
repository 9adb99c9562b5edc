"""From a Go producer to NumPy."""

import contextlib
import gc
import hashlib
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import CLIPS, PATIENCE, pattern, sample

import penstock


@pytest.mark.parametrize("link", ["local", "tcp"])
@pytest.mark.parametrize("clip", CLIPS)
def test_a_real_clip_arrives_in_its_slots(stream, clip, link):
    shape, count, md5 = CLIPS[clip]
    producer = stream.producer(sample(f"video/{clip}"))
    digest, sequences, addresses = hashlib.md5(), [], set()
    with penstock.subscribe(stream.name, link=link, slots=3) as frames:
        for frame in frames:
            array = np.from_dlpack(frame)
            assert (array.ctypes.data, array.shape, array.dtype) == (frame.address, shape, np.uint8)
            assert not array.flags.writeable
            digest.update(array)
            sequences.append(frame.sequence)
            addresses.add(frame.address)
    assert sequences == list(range(count))
    assert digest.hexdigest() == md5
    assert len(addresses) <= 3
    assert (frame.format.kind, frame.format.shape, frame.gpu) == ("video", shape, None)
    assert (frames.path.link, frames.path.consumer, frames.dropped) == (link, "host", {})
    assert producer.report()["frames"] == frames.report()["frames"] == count


def test_a_real_clip_is_read_in_the_producers_own_slots(stream):
    clip, (_, count, md5) = next(iter(CLIPS.items()))
    producer = stream.producer(sample(f"video/{clip}"))
    digest = hashlib.md5()
    with penstock.subscribe(stream.name, shared_ring=True, require="zero-copy") as frames:
        for frame in frames:
            digest.update(np.from_dlpack(frame))
    assert digest.hexdigest() == md5
    assert frames.path.shared_ring
    assert producer.report()["frames"] == count


def test_lossy_loops_on_a_shared_ring_go_on_although_each_has_a_share_of_one_slot(stream):
    stream.pattern("--slots", 8, "--fps", 200, "--wait", 4)
    with contextlib.ExitStack() as stack:
        loops = [
            stack.enter_context(penstock.subscribe(stream.name, shared_ring=True, policy="drop")) for _ in range(4)
        ]
        newest = [next(frames) for frames in loops]
        for _ in range(10):
            newest = [next(frames) for frames in loops]  # each still has its last frame
            for frame in newest:
                assert np.array_equal(np.from_dlpack(frame), pattern(frame.sequence, 4096))
        assert all(frames.path.shared_ring for frames in loops)


def test_complex_integers_gain_a_dimension(stream):
    recording = sample("iq/V16-beacon-NB-IoT-uplink.sigmf-meta")
    stream.producer(recording)
    with penstock.subscribe(stream.name) as frames:
        got = np.concatenate([np.from_dlpack(frame, copy=True).reshape(-1, frame.shape[-1]) for frame in frames])
    want = np.fromfile(recording.with_suffix(".sigmf-data"), "<i2").reshape(-1, 2)
    np.testing.assert_array_equal(got, want, strict=True)


def test_padded_rows_become_strides(stream, tmp_path):
    padded = np.arange(4 * 16, dtype=np.uint8).reshape(4, 16)
    padded.tofile(tmp_path / "in.raw")
    stream.producer(tmp_path / "in.raw", "--video-layout", "10x4:mono:stride=16")
    with penstock.subscribe(stream.name) as frames:
        array = np.from_dlpack(next(frames))
    assert array.strides == (16, 1)
    np.testing.assert_array_equal(array, padded[:, :10])


def test_a_view_keeps_its_slot_while_others_flow_and_after_closing(stream):
    stream.pattern("--frames", 200)
    with penstock.subscribe(stream.name, slots=3) as frames:
        view = np.from_dlpack(next(frames))[8:]
        for frame in frames:
            np.testing.assert_array_equal(np.from_dlpack(frame), pattern(frame.sequence, 4096))
    assert frame.sequence == 199
    del frames, frame
    gc.collect()
    np.testing.assert_array_equal(view, pattern(0, 4096)[8:])


def test_holding_every_slot_is_an_error_that_can_be_mended(stream):
    stream.pattern()
    with penstock.subscribe(stream.name, slots=2) as frames:
        held = [np.from_dlpack(next(frames)) for _ in range(2)]
        with pytest.raises(penstock.SlotsHeldError, match=r"every slot is held \(2\).*more slots"):
            next(frames)
        held.pop()
        assert next(frames).sequence == 2


def test_short_waits_also_learn_that_every_slot_is_held(stream):
    stream.pattern()
    with penstock.subscribe(stream.name, slots=1) as frames:
        held = next(frames)
        with pytest.raises(penstock.SlotsHeldError):  # noqa: PT012
            while held:
                with contextlib.suppress(TimeoutError):
                    frames.receive(0.05)


def test_garbage_does_not_hold_slots(stream):
    stream.pattern()
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # so that nothing else collects it
    try:
        with penstock.subscribe(stream.name, slots=1) as frames:
            cycle = [next(frames)]
            cycle.append(cycle)
            del cycle
            assert next(frames).sequence == 1
    finally:
        gc.set_threshold(*thresholds)


def test_latest_gives_the_newest_and_counts_the_rest(stream):
    producer = stream.pattern("--frames", 50, "--fps", 500)
    with penstock.subscribe(stream.name, policy="latest") as frames:
        offered = producer.report()["frames"]
        got = [frame.sequence for frame in frames]
    assert len(got) == 1
    assert frames.dropped["superseded"] > 0
    assert got[0] >= frames.dropped["superseded"]
    assert frames.report()["frames"] + sum(frames.dropped.values()) == offered == 50


def test_a_slow_loop_skips_the_stale_frames_of_a_live_stream(stream):
    with penstock.subscribe(stream.name) as frames:
        with penstock.publish(stream.name, live=True, wait=1, slots=64) as out:
            out.send(np.zeros(1))
            next(frames)
            for _ in range(5):
                out.send(np.zeros(1))
            while frames.report()["dropped"].get("stale", 0) < 4:
                time.sleep(0.05)
            assert next(frames).sequence == 5
        assert list(frames) == []
    assert (frames.report()["frames"], frames.dropped) == (2, {"stale": 4})


def test_a_group_shares_the_frames(stream):
    stream.pattern("--frames", 100, "--wait", 2)

    def work(_):
        with penstock.subscribe(stream.name, group="workers", timeout=PATIENCE) as frames:
            return [frame.sequence for frame in frames]

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(work, range(2))
    assert sorted(first + second) == list(range(100))


def test_threads_share_a_subscription(stream):
    stream.pattern("--frames", 2000)
    with ThreadPoolExecutor() as pool, penstock.subscribe(stream.name) as frames:
        shares = list(pool.map(lambda _: [frame.sequence for frame in frames], range(3)))
    assert sorted(sum(shares, [])) == list(range(2000))


def test_a_limit_ends_the_iteration(stream):
    stream.pattern()
    with penstock.subscribe(stream.name, frames=3) as frames:
        assert [frame.sequence for frame in frames] == [0, 1, 2]
        with pytest.raises(EOFError):
            frames.receive()


def test_following_outlasts_a_producer(stream):
    with penstock.subscribe(stream.name, follow=True) as frames:
        for size in (64, 128):
            producer = stream.pattern("--frames", 1, size=size)
            assert next(frames).shape == (size,)
            producer.finish()


def test_a_killed_producer_is_an_error(stream):
    producer = stream.pattern()
    with penstock.subscribe(stream.name, timeout=1.5) as frames:
        next(frames)
        producer.kill()
        with pytest.raises(penstock.ProducerLostError):
            sum(1 for _ in frames)


def test_a_path_that_is_unavailable_is_an_error(stream):
    stream.pattern("--link", "tcp")
    with penstock.subscribe(stream.name, require="zero-copy") as frames, pytest.raises(penstock.NoPathError):
        next(frames)


@pytest.mark.parametrize(("options", "encrypted"), [({"plaintext": True}, False), ({"require": "encrypted"}, True)])
def test_the_url_of_a_server_with_tls_is_enough_and_the_path_says_if_it_is_encrypted(stream, options, encrypted):
    server = stream.start("penstock", "serve", "--listen", "0.0.0.0:0", "--token", "sesame")
    url = "tls://sesame@127.0.0.1:" + server.stdout.readline().strip().rpartition(":")[2]
    stream.pattern("--frames", 2, "--nats", url)
    with penstock.subscribe(stream.name, nats=url, link="tcp", **options) as frames:
        assert [frame.sequence for frame in frames] == [0, 1]
    assert frames.path.encrypted == encrypted


def test_waiting_times_out_and_can_be_tried_again(stream):
    with penstock.subscribe(stream.name) as frames:
        for timeout in (0, 0.05):
            with pytest.raises(TimeoutError):
                frames.receive(timeout)
        assert frames.path is None
        began = time.time_ns()
        stream.pattern()
        frame = frames.receive(PATIENCE)
    assert frame.sequence == 0
    assert began < frame.captured_ns < time.time_ns()


def test_another_thread_runs_during_a_wait_and_can_end_it(stream):
    frames = penstock.subscribe(stream.name)
    closer = threading.Timer(0.1, frames.close)
    closer.start()
    assert list(frames) == []
    closer.join()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"policy": "newest"}, "policy=newest: choose lossless, drop or latest"),
        ({"slot": 4}, 'there is no option "slot": choose from'),
        ({"slots": 0}, "slots=0: give a whole number from 1"),
        ({"gpu": "cuda:0"}, "gpu=cuda:0: give a whole number"),
        ({"fence": "none"}, "fence=none: choose gpu or stream"),
        ({"timeout": -1}, "timeout=-1: give a number of seconds"),
        ({"tlscert": "a.pem"}, "tlscert and tlskey go together"),
        ({"stream": "a b"}, '"a b"'),
    ],
)
def test_a_bad_option_is_named(options, text):
    with pytest.raises(ValueError, match=re.escape(text)):
        penstock.subscribe(**{"stream": "unused", **options})
