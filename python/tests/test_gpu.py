"""PyTorch, CuPy and JAX on a real GPU. lab/python-gpu runs these."""

import asyncio
import contextlib
import ctypes
import hashlib
import importlib
import os

import numpy as np
import pytest
import snippets
from support import CLIPS, missing, pattern, sample

import penstock

GPU, MEMORY = 0, "gpu"
SPIN_CYCLES = 40_000_000  # about 20 ms, in which a slot could be refilled many times


class Torch:
    def __init__(self):
        self.lib = importlib.import_module("torch")
        self.from_dlpack = self.lib.from_dlpack
        self.sync = self.lib.cuda.synchronize

    def address(self, array):
        return array.data_ptr()

    def upload(self, array):
        return self.lib.tensor(array, device="cuda")

    def download(self, array):
        return array.cpu().numpy()

    def side_stream(self):
        side = self.lib.cuda.Stream()
        return lambda: self.lib.cuda.stream(side)

    def slow_copy(self, to, array):
        self.lib.cuda._sleep(SPIN_CYCLES)
        to.copy_(array)


class CuPy:
    SLOW_COPY = """
    extern "C" __global__ void slow_copy(unsigned char *to, const unsigned char *from, long long n, long long cycles) {
      for (long long start = clock64(); clock64() - start < cycles;) {}
      for (long long i = threadIdx.x; i < n; i += blockDim.x) to[i] = ((volatile const unsigned char *)from)[i];
    }"""

    def __init__(self):
        self.lib = importlib.import_module("cupy")
        self.from_dlpack, self.upload, self.download = self.lib.from_dlpack, self.lib.asarray, self.lib.asnumpy
        self.sync = self.lib.cuda.runtime.deviceSynchronize
        self.kernel = self.lib.RawKernel(self.SLOW_COPY, "slow_copy")

    def address(self, array):
        return array.data.ptr

    def side_stream(self):
        side = self.lib.cuda.Stream(non_blocking=True)
        return lambda: side

    def slow_copy(self, to, array):
        self.kernel((1,), (1024,), (to, array, np.int64(array.nbytes), np.int64(SPIN_CYCLES)))


class Jax:
    def __init__(self):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.lib = importlib.import_module("jax")
        self.from_dlpack = importlib.import_module("jax.numpy").from_dlpack
        self.upload, self.download = self.lib.device_put, np.array

    def address(self, array):
        return array.unsafe_buffer_pointer()


LIBRARIES = {"torch": Torch, "cupy": CuPy, "jax": Jax}
every_library = pytest.mark.parametrize("library", LIBRARIES, indirect=True)
with_streams = pytest.mark.parametrize("library", ["torch", "cupy"], indirect=True)


@pytest.fixture(scope="module")
def library(request):
    try:
        if code := ctypes.CDLL("libcuda.so.1").cuInit(0):
            missing("gpu", f"cuInit failed with {code}")
        return LIBRARIES[request.param]()
    except (OSError, ImportError) as error:
        missing("gpu", error)


@every_library
@pytest.mark.parametrize(("clip", "link"), [("footage-422.y4m", "local"), ("logo-444.y4m", "tcp")])
def test_a_real_clip_arrives_in_its_slots(library, stream, clip, link):
    shape, count, md5 = CLIPS[clip]
    producer = stream.producer(sample(f"video/{clip}"), memory=MEMORY)
    digest, sequences, addresses = hashlib.md5(), [], set()
    with penstock.subscribe(stream.name, gpu=GPU, link=link, slots=4, timeout=15) as frames:
        for frame in frames:
            array = library.from_dlpack(frame)
            assert (frame.gpu, library.address(array)) == (GPU, frame.address)
            pixels = library.download(array)
            assert (pixels.shape, pixels.dtype) == (shape, np.uint8)
            digest.update(pixels.tobytes())
            sequences.append(frame.sequence)
            addresses.add(frame.address)
    assert sequences == list(range(count))
    assert digest.hexdigest() == md5
    assert len(addresses) <= 4
    assert (frames.path.link, frames.path.zero_copy) == (link, link == "local")
    assert producer.report()["frames"] == count


@every_library
def test_a_shared_ring_is_read_in_place(library, stream):
    count, size = 20, 1 << 16
    stream.pattern("--frames", count, size=size, memory=MEMORY)
    with penstock.subscribe(stream.name, gpu=GPU, shared_ring=True, timeout=15) as frames:
        for frame in frames:
            array = library.from_dlpack(frame)
            assert library.address(array) == frame.address
            assert np.array_equal(library.download(array + 1), pattern(frame.sequence, size) + 1)
    assert (frames.path.shared_ring, frames.report()["frames"]) == (True, count)


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_a_write_to_a_shared_ring_harms_only_the_writer(library, stream):
    size = 1 << 16
    stream.pattern("--frames", 2, "--wait", 2, size=size, memory=MEMORY)
    writer = stream.python("""
        import os, torch
        frames = penstock.subscribe(NAME, gpu=0, shared_ring=True, policy="drop", timeout=15)
        try:
            torch.from_dlpack(next(frames)).zero_()
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """)
    with penstock.subscribe(stream.name, gpu=GPU, shared_ring=True, timeout=15) as frames:
        first = next(frames)
        assert "illegal memory access" in writer.finish()
        assert np.array_equal(library.download(library.from_dlpack(first)), pattern(0, size))


def read_slowly(library, stream, *, link, fence, converted_on_side, convert):
    """Return the frames that a kernel found overwritten, when Python had let go of each at once."""
    count, size = 10, 1 << 16
    path = {"shared_ring": True} if link == "shared" else {"link": link}
    stream.pattern("--frames", 2 * count, *(["--slots", 2] if link == "shared" else []), size=size, memory=MEMORY)
    side = library.side_stream()
    seen = [library.upload(np.zeros(size, np.uint8)) for _ in range(count)]
    library.sync()
    with side():
        library.slow_copy(seen[0], seen[1])  # loading a kernel waits for the GPU, which would hide a race
    library.sync()
    with penstock.subscribe(stream.name, gpu=GPU, slots=2, fence=fence, timeout=15, **path) as frames:
        for n, frame in enumerate(frames):
            assert frame.sequence == n
            if n < count:  # the rest are there to overwrite these
                with side() if converted_on_side else contextlib.nullcontext():
                    array = convert(frame)
                with side():
                    library.slow_copy(seen[n], array)
                del array
            if n == 2 * count - 1:
                library.sync()  # the ring goes with its last frame, and a kernel with no fence would fault
            frame.release()
        library.sync()
    assert (frames.report()["frames"], frames.path.shared_ring) == (2 * count, link == "shared")
    return [n for n in range(count) if not np.array_equal(library.download(seen[n]), pattern(n, size))]


@with_streams
@pytest.mark.parametrize(
    ("link", "fence", "converted_on_side"),
    [("local", "gpu", False), ("local", "stream", True), ("tcp", "gpu", True), ("shared", "gpu", False)],
)
def test_a_slow_kernel_keeps_its_slot(library, stream, link, fence, converted_on_side):
    options = {"link": link, "fence": fence, "converted_on_side": converted_on_side}
    assert read_slowly(library, stream, convert=library.from_dlpack, **options) == []


@with_streams
def test_a_slow_kernel_on_another_stream_than_was_named(library, stream):
    """This shows that the tests around it can fail."""
    options = {"link": "local", "fence": "stream", "converted_on_side": False}
    assert read_slowly(library, stream, convert=library.from_dlpack, **options) != []


@with_streams
@pytest.mark.parametrize("fence", ["gpu", "stream"])
def test_a_slow_kernel_on_an_unnamed_stream(library, stream, fence):
    def unnamed(frame):
        return library.from_dlpack(frame.__dlpack__(stream=-1))

    assert read_slowly(library, stream, link="local", fence=fence, converted_on_side=True, convert=unnamed) == []


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
@pytest.mark.parametrize("fence", ["gpu", "stream"])
def test_a_slow_kernel_that_was_given_the_address(library, stream, fence):
    def by_address(frame):
        memory = library.lib.cuda.UnownedMemory(frame.address, frame.nbytes, None, GPU)
        return library.lib.ndarray(frame.shape, frame.dtype, library.lib.cuda.MemoryPointer(memory, 0))

    assert read_slowly(library, stream, link="local", fence=fence, converted_on_side=True, convert=by_address) == []


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
def test_a_thread_with_no_context_is_left_with_none(library, stream):
    stream.pattern(memory=MEMORY)
    stream.python("""
        import ctypes
        context = ctypes.c_void_p()
        with penstock.subscribe(NAME, gpu=0, timeout=15) as frames:
            next(frames).__dlpack__()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        assert context.value is None, context
    """).finish()


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
def test_exit_ends_a_stream_from_the_gpu(library, stream):
    consumer = stream.consumer(memory=MEMORY)
    stream.python("""
        import cupy
        out = penstock.publish(NAME, timeout=15)
        for _ in range(20):
            out.send(cupy.zeros(1 << 20))
    """).finish()
    assert consumer.report()["frames"] == 20


@every_library
def test_arrays_keep_their_slots_until_they_go(library, stream):
    stream.pattern(memory=MEMORY)
    with penstock.subscribe(stream.name, gpu=GPU, slots=2, timeout=15) as frames:
        held = [library.from_dlpack(next(frames)) for _ in range(2)]
        with pytest.raises(penstock.SlotsHeldError):
            next(frames)
        del held[1]
        assert [next(frames).sequence for _ in range(5)] == [2, 3, 4, 5, 6]
    np.testing.assert_array_equal(library.download(held[0]), pattern(0, 4096))


@every_library
def test_arrays_reach_a_go_consumer(library, stream, tmp_path):
    arrays = np.random.default_rng(1).random((5, 24, 24), np.float32)
    consumer = stream.consumer(tmp_path / "out.npy", memory=MEMORY)
    with penstock.publish(stream.name, timeout=15) as out:
        for array in arrays:
            out.send(library.upload(array))
        out.send(library.upload(arrays[0]).T)  # with gaps, but for JAX
    assert consumer.report()["path"]["zero_copy"]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), [*arrays, arrays[0].T])


@with_streams
def test_sending_waits_for_a_slow_writer(library, stream):
    count, size = 4, 1 << 16
    sources = [library.upload(pattern(n, size)) for n in range(count)]
    array, side = library.upload(np.zeros(size, np.uint8)), library.side_stream()
    library.sync()
    with penstock.subscribe(stream.name, gpu=GPU, slots=count, timeout=15) as frames:
        with penstock.publish(stream.name, timeout=15) as out, side():
            for source in sources:
                library.slow_copy(array, source)
                out.send(array)
        got = [library.download(library.from_dlpack(frame)) for frame in frames]
    np.testing.assert_array_equal(got, [pattern(n, size) for n in range(count)])


@every_library
@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_parts_vary_with_one_format_and_pass_on_a_frame(library, stream, link):
    rng, first = np.random.default_rng(1), None
    with (
        penstock.subscribe(stream.name, gpu=GPU, link=link, slots=4, timeout=15) as frames,
        penstock.publish(stream.name, max_rows=100, timeout=15) as out,
    ):
        for n in (0, 3, 100, 0, 1):
            want = {"boxes": rng.random((n, 4), np.float32), "scores": rng.random(n, np.float32)}
            arrays = {name: library.upload(array) for name, array in want.items()}
            header = {"like": first} if first else {"sequence": 41, "named_metadata": {"lens": b"wide"}}
            out.send({**arrays, "count": np.int32(n)}, **header)  # the count is on the host
            frame = frames.receive(15)
            first = first or frame
            assert frame.format is first.format
            assert (frame.sequence, frame.epoch, frame.named_metadata) == (41, first.epoch, {"lens": b"wide"})
            assert np.from_dlpack(frame["count"], device="cpu").tolist() == [n]
            for name, array in want.items():
                assert (frame[name].gpu, frame[name].shape) == (GPU, array.shape)
                got = library.from_dlpack(frame[name])
                np.testing.assert_array_equal(library.download(got), array, strict=True)
                assert n == 0 or library.address(got) == frame[name].address
            del got
            frame.release()
        with pytest.raises(ValueError, match="max_rows is 100"):
            out.send({"scores": library.upload(np.zeros(101, np.float32))})
    assert out.report()["frames"] == 5


@with_streams
def test_a_slow_kernel_keeps_the_slot_of_a_part(library, stream):
    count, size = 4, 1 << 16
    side = library.side_stream()
    seen = [library.upload(np.zeros(size, np.uint8)) for _ in range(count)]
    library.sync()
    with side():
        library.slow_copy(seen[0], seen[1])  # loads the kernel
    library.sync()
    with (
        penstock.subscribe(stream.name, gpu=GPU, slots=1, fence="stream", timeout=15) as frames,
        penstock.publish(stream.name, slots=count, timeout=15) as out,
    ):
        for n in range(count):
            out.send({"n": np.int32(n), "data": library.upload(pattern(n, size))})
        for n in range(count):
            frame = frames.receive(15)
            with side():
                library.slow_copy(seen[n], library.from_dlpack(frame["data"]))
            frame.release()
        library.sync()
    np.testing.assert_array_equal([library.download(array) for array in seen], [pattern(n, size) for n in range(count)])


@with_streams
def test_async_sending_waits_for_a_slow_writer_of_parts(library, stream):
    count, size = 4, 1 << 16
    sources = [library.upload(pattern(n, size)) for n in range(count + 1)]
    arrays, side = {name: library.upload(np.zeros(size, np.uint8)) for name in "ab"}, library.side_stream()
    library.sync()

    async def send():
        async with penstock.publish(stream.name, timeout=15) as out:
            with side():
                for n in range(count):
                    library.slow_copy(arrays["a"], sources[n])
                    library.slow_copy(arrays["b"], sources[n + 1])
                    await out.send_async(arrays)

    async def main():
        async with penstock.subscribe(stream.name, gpu=GPU, slots=count + 1, timeout=15) as frames:
            sender = asyncio.create_task(send())
            received = [frame async for frame in frames]
            await sender
        return received

    got = [[library.download(library.from_dlpack(frame[name])) for name in "ab"] for frame in asyncio.run(main())]
    np.testing.assert_array_equal(got, [[pattern(n, size), pattern(n + 1, size)] for n in range(count)])


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
def test_dlpack_copies_a_frame_to_the_host(library, stream):
    stream.pattern(memory=MEMORY)
    with penstock.subscribe(stream.name, gpu=GPU, slots=1, timeout=15) as frames:
        copies = [np.from_dlpack(next(frames), device="cpu", copy=copy) for copy in (None, True, None)]
    np.testing.assert_array_equal(copies, [pattern(n, 4096) for n in range(3)])


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
def test_sending_managed_memory_waits_for_a_slow_writer(library, stream):
    size, cupy = 1 << 16, library.lib
    array, source = cupy.ndarray(size, np.uint8, cupy.cuda.malloc_managed(size)), library.upload(pattern(1, size))
    array.fill(0)
    library.sync()

    class Managed:  # what the capsule says depends on the version of CuPy
        def __dlpack_device__(self):
            return 13, 0

        def __dlpack__(self, stream):
            capsule, pointer = array.__dlpack__(stream=stream), ctypes.PyDLL(None).PyCapsule_GetPointer
            pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
            (ctypes.c_int32 * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = 13, 0
            return capsule

    with penstock.subscribe(stream.name, gpu=GPU, timeout=15) as frames, penstock.publish(stream.name) as out:
        out.send(Managed(), timeout=15)
        with library.side_stream()():
            library.slow_copy(array, source)
            out.send(Managed(), timeout=15)
        got = [np.from_dlpack(frames.receive(15), device="cpu") for _ in range(2)]
    np.testing.assert_array_equal(got, [np.zeros(size), pattern(1, size)])


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
def test_exit_is_clean_with_an_array_alive(library, stream):
    stream.pattern(memory=MEMORY)
    child = stream.python("""
        import cupy
        frames = penstock.subscribe(NAME, gpu=0, timeout=15)
        array = cupy.from_dlpack(next(frames))
        print(array.get()[0])
    """)
    assert int(child.finish()) == pattern(0, 8)[0]


@pytest.mark.parametrize("library", ["torch"], indirect=True)
@pytest.mark.parametrize("code", snippets.find(gpu=True))
def test_a_snippet(library, stream, code):
    snippets.run(stream, code, penstock=penstock, torch=library.lib)


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_cameras_go_through_a_model_in_batches(library, stream):
    torch, count, names = library.lib, 10, ("door", "gate", "yard")
    for name in names:
        camera = ["pattern:video", "--video-layout", "128x72:nv12", "--frames", count, "--memory", MEMORY]
        stream.start("producer", f"{stream.name}.cam.{name}", *camera)
    weight, want = torch.ones((), device="cuda", requires_grad=True), {}
    process = "rgb:64x36:float16,batch:4:wait=20ms"
    with (
        penstock.subscribe(f"{stream.name}.boxes.*", slots=count, follow=True) as results,
        penstock.subscribe(f"{stream.name}.cam.*", gpu=GPU, wait=len(names), process=process) as batches,
        penstock.publish(f"{stream.name}.boxes.*", max_rows=100, wait=1) as out,
    ):
        for n, batch in enumerate(batches):
            pictures = torch.from_dlpack(batch)
            assert pictures.shape == (len(batch.items), 3, 36, 64)
            boxes, scores = pictures[:, 0, :, :4], pictures.float().mean(dim=(1, 3)) * weight  # boxes has gaps
            if n % 2:
                out.send({"boxes": boxes, "scores": scores}, like=batch)
            for i, item in enumerate(batch.items):
                if not n % 2:
                    out.send({"boxes": boxes[i], "scores": scores[i]}, like=item)
                key = item.stream.replace(".cam.", ".boxes."), item.sequence
                want[key] = library.download(boxes[i].clone()), library.download(scores[i].detach())
        got = [results.receive(15) for _ in range(count * len(names))]
    assert {(result.stream, result.sequence) for result in got} == set(want)
    for result in got:
        for name, array in zip(("boxes", "scores"), want[result.stream, result.sequence], strict=True):
            np.testing.assert_array_equal(np.from_dlpack(result[name]), array, strict=True)


@with_streams
@pytest.mark.parametrize("size", [1 << 10, 1 << 17], ids=["small", "large"])
@pytest.mark.parametrize("on_side", [False, True])
def test_results_are_enqueued_behind_a_slow_writer(library, stream, size, on_side):
    count = 4
    sources = [library.upload(pattern(n, size)) for n in range(count)]
    array, side = library.upload(np.zeros(size, np.uint8)), library.side_stream()
    library.sync()
    stream.start("producer", f"{stream.name}.cam.door", "pattern", "--frames", 1, "--memory", "host")
    with (
        penstock.subscribe(f"{stream.name}.cam.*", timeout=15) as frames,
        penstock.subscribe(f"{stream.name}.boxes.door", slots=count, timeout=15) as results,
        penstock.publish(f"{stream.name}.boxes.*", wait=1) as out,
        side() if on_side else contextlib.nullcontext(),
    ):
        like = next(frames)
        for source in sources:  # each write must come after the copy of the one before
            library.slow_copy(array, source)
            out.send(array, like=like)
        got = [np.from_dlpack(results.receive(15)) for _ in range(count)]
    np.testing.assert_array_equal(got, [pattern(n, size) for n in range(count)])


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_compressed_video_is_decoded_on_the_gpu(library, stream):
    clip = sample("compressed/test-25fps.h264")
    stream.producer(clip, memory=MEMORY)
    with penstock.subscribe(stream.name, gpu=GPU, process="decode:hardware", timeout=15) as frames:
        got = [(frame.gpu, hashlib.md5(bytes(frame)).hexdigest()) for frame in frames]
    assert got == [(GPU, md5) for md5 in clip.with_suffix(".h264.md5").read_text().split()]


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_compressed_cameras_are_batched_on_the_gpu(library, stream):
    for name in ("h264", "h265"):
        stream.start("producer", f"{stream.name}.{name}", sample(f"compressed/test-25fps.{name}"), "--memory", "host")
    process, items = "decode,rgb:640x360:float16,batch:32:wait=20ms", set()
    with penstock.subscribe(f"{stream.name}.*", gpu=GPU, process=process, wait=2, timeout=15) as batches:
        for batch in batches:
            assert (batch.gpu, library.from_dlpack(batch).shape) == (GPU, (len(batch.items), 3, 360, 640))
            items |= {(item.stream, item.sequence) for item in batch.items}
    assert len(items) == 500
