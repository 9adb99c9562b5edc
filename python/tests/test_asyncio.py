"""asyncio, and the descriptor behind it."""

import asyncio
import contextlib
import functools
import gc
import os
import random
import select
import socket
import threading

import numpy as np
import pytest
from support import PATIENCE, pattern

import penstock


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def readable(frames, timeout=0):
    return bool(select.select([frames], [], [], timeout)[0])


async def turns(count=20):
    """Let every other task run until it has to wait."""
    for _ in range(count):
        await asyncio.sleep(0)


@in_loop
async def test_async_for_gives_every_frame_and_lets_other_tasks_run(stream):
    stream.pattern("--frames", 200)
    order = []

    async def other():
        while True:
            order.append(None)
            await asyncio.sleep(0)

    async with penstock.subscribe(stream.name) as frames:
        task = asyncio.create_task(other())
        async for frame in frames:
            assert order.pop() is None
            order.append(frame.sequence)
            np.testing.assert_array_equal(np.from_dlpack(frame), pattern(frame.sequence, 4096))
        task.cancel()
        with pytest.raises(EOFError):
            await frames.receive_async()
    assert [n for n in order if n is not None] == list(range(200))
    assert frames.report()["frames"] == 200


async def cancel_after_some_turns(awaitable, rng):
    task = asyncio.ensure_future(awaitable)
    await turns(rng.randrange(5))
    task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        raise TimeoutError
    return task.result()


async def time_out(awaitable, rng):
    async with asyncio.timeout(rng.choice([0, 1e-5, 1e-3, 0.1])):
        return await awaitable


INTERRUPTIONS = {
    "cancel": cancel_after_some_turns,
    "timeout": time_out,
    "wait_for": lambda awaitable, rng: asyncio.wait_for(awaitable, rng.choice([0, 1e-5, 1e-3, 0.1])),
}


@pytest.mark.parametrize("interrupt", INTERRUPTIONS.values(), ids=INTERRUPTIONS)
@in_loop
async def test_cancelling_loses_and_repeats_no_frame(stream, interrupt):
    rng, interrupted = random.Random(1), {"send": 0, "receive": 0}

    async def insist(side, call):
        while True:
            try:
                return await interrupt(call(), rng)
            except TimeoutError:
                interrupted[side] += 1

    async def send():
        async with penstock.publish(stream.name, slots=2) as out:
            for n in range(200):
                await insist("send", functools.partial(out.send_async, np.array([n])))

    got = []
    async with penstock.subscribe(stream.name, policy="lossless", slots=2) as frames:
        sender = asyncio.create_task(send())
        with contextlib.suppress(EOFError):
            while True:
                frame = await insist("receive", frames.receive_async)
                got.append((frame.sequence, int(np.from_dlpack(frame)[0])))
                frame.release()
        await sender
    assert got == [(n, n) for n in range(200)]
    assert min(interrupted.values()) > 10


@in_loop
async def test_absent_streams_take_no_thread_and_hold_up_no_other(stream):
    async def count(name):
        async with penstock.subscribe(name) as frames:
            opened.release()
            return len([None async for _ in frames])

    opened, threads = asyncio.Semaphore(0), set(threading.enumerate())
    absent = [asyncio.create_task(count(f"{stream.name}.{n}")) for n in range(48)]
    for _ in absent:
        await opened.acquire()
    stream.pattern("--frames", 20)
    assert await count(stream.name) == 20
    assert set(threading.enumerate()) <= threads
    assert not any(task.done() for task in absent)
    for task in absent:
        task.cancel()
    await asyncio.wait(absent)


@in_loop
async def test_tasks_share_a_subscription_and_a_publisher_in_order(stream):
    async def work():
        return [int(np.from_dlpack(frame)[0]) async for frame in frames]

    async with penstock.subscribe(stream.name, slots=8) as frames:
        workers = asyncio.gather(work(), work(), work())
        async with penstock.publish(stream.name, slots=2) as out:
            await asyncio.gather(*(out.send_async(np.array([n])) for n in range(90)))
        shares = await workers
    assert sorted(sum(shares, [])) == list(range(90))
    assert all(share and share == sorted(share) for share in shares)


@pytest.mark.parametrize("close", ["aclose", "close", "thread"])
@in_loop
async def test_closing_wakes_the_tasks_that_wait(stream, close):
    async with penstock.subscribe(stream.name) as frames:
        waiting = [asyncio.ensure_future(anext(frames, "end")) for _ in range(3)]
        await turns()
        if close == "close":
            frames.close()
        else:
            await (frames.aclose() if close == "aclose" else asyncio.to_thread(frames.close))
        assert await asyncio.gather(*waiting) == ["end"] * 3


@in_loop
async def test_a_publisher_waits_for_a_slow_consumer_while_the_loop_runs(stream):
    async with penstock.subscribe(stream.name, slots=1) as frames:
        out = penstock.publish(stream.name, slots=2)
        sent = 0
        await out.send_async(np.array([sent]))
        with contextlib.suppress(TimeoutError):
            for sent in range(1, 100):
                await out.send_async(np.array([sent]), timeout=0.1)
        assert sent <= 3  # the two rings are full
        closing = asyncio.create_task(out.aclose())
        got = []
        async for frame in frames:
            got.append(int(np.from_dlpack(frame)[0]))
            frame.release()
        await closing
    assert got == list(range(sent))


@in_loop
async def test_an_exception_in_async_with_fails_the_consumers(stream):
    async with penstock.subscribe(stream.name) as frames:
        with contextlib.suppress(KeyError):
            async with penstock.publish(stream.name) as out:
                await out.send_async(np.zeros(1))
                raise KeyError("the camera fell")
        with pytest.raises(penstock.ProducerLostError, match="the camera fell"):
            [_ async for _ in frames]


@pytest.mark.parametrize("end", [penstock.subscribe, penstock.publish])
@in_loop
async def test_a_server_that_does_not_answer_blocks_neither_opening_nor_closing(end):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"nats://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(TimeoutError):  # not penstock.Error, which would come when the client gave up
            async with asyncio.timeout(0.05), end("unused", nats=url):
                pass
        unopened = end("unused", nats=url)
        assert unopened.report()["frames"] == 0
        await unopened.aclose()


@in_loop
async def test_an_absent_server_is_an_error_at_the_first_use():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"nats://127.0.0.1:{deaf.getsockname()[1]}"
        refused = functools.partial(pytest.raises, penstock.Error, match="cannot connect to NATS")
        with refused():
            async with penstock.subscribe("unused", nats=url):
                pass
        with refused(), penstock.publish("unused", nats=url):
            pass
        with refused():
            await penstock.subscribe("unused", nats=url).receive_async()
        out = penstock.publish("unused", nats=url)
        with refused():
            await out.send_async(np.zeros(1))
        with refused():
            await out.aclose()
        with refused():
            penstock.subscribe("unused", nats=url, background=False)


@in_loop
async def test_holding_every_slot_is_an_error_in_a_task_too(stream):
    stream.pattern()
    async with penstock.subscribe(stream.name, slots=1) as frames:
        held = await frames.receive_async()
        with pytest.raises(penstock.SlotsHeldError):
            await frames.receive_async()
        held.release()
        assert (await frames.receive_async()).sequence == 1


def test_the_descriptor_is_readable_while_receive_would_not_wait(stream):
    with penstock.subscribe(stream.name, slots=2) as frames:
        assert not readable(frames)
        with penstock.publish(stream.name) as out:
            out.send(np.zeros(1))
            assert readable(frames, PATIENCE)
            assert readable(frames)
            held = [frames.receive(0)]
            assert not readable(frames)

            out.send(np.zeros(1))
            assert readable(frames, PATIENCE)
            held.append(frames.receive(0))
            assert readable(frames, PATIENCE)
            with pytest.raises(penstock.SlotsHeldError):
                frames.receive(0)
            held.clear()
            assert not readable(frames)
        assert readable(frames, PATIENCE)
        with pytest.raises(EOFError):
            frames.receive(0)
    assert readable(frames)


def test_no_descriptor_is_left_open(stream):
    def count():
        links = []
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(f"/proc/self/fd/{fd}"))
        return links.count("anon_inode:[eventfd]")

    async def use():
        async with penstock.subscribe(stream.name) as frames, penstock.publish(f"{stream.name}.out") as out:
            frames.fileno()
            for call in (frames.receive_async(0.01), out.send_async(np.zeros(1), timeout=0.01)):
                with pytest.raises(TimeoutError):
                    await call
            return count()

    asyncio.run(use())  # Go's own poller opens one
    gc.collect()
    before = count()
    assert asyncio.run(use()) > before
    gc.collect()
    assert count() <= before
