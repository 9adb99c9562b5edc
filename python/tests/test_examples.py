"""The examples, and those of the docs' snippets that need no GPU."""

import subprocess
import sys

import numpy as np
import pytest
import snippets
from support import PATIENCE, ROOT, pattern

import penstock


def test_the_python_example(stream, tmp_path):
    stream.producer("pattern:video", "--video-layout", "64x64:mono", "--fps", 50)
    stream.start(sys.executable, ROOT / "examples" / "python" / "motion.py", stream.name, f"{stream.name}.motion")
    stream.start("consumer", f"{stream.name}.motion", tmp_path / "out.npy", "--frames", 10, "--memory", "host").finish()
    motion = np.load(tmp_path / "out.npy")
    assert (motion.shape, motion.dtype) == ((10, 8, 8), np.float32)
    assert (motion == 0).mean() > 0.5  # only a band moves
    assert motion.max() > 0


def test_the_asyncio_example(stream):
    cameras = [f"{stream.name}.{n}" for n in range(8)]
    stream.start(sys.executable, ROOT / "examples" / "python" / "boxes.py", *cameras)
    for camera in cameras[-2:]:  # the others stay absent
        formats = []
        with penstock.subscribe(f"{camera}.boxes") as results:
            for epoch in (1, 2):  # the camera is restarted
                with penstock.publish(camera) as out:
                    for bright in (0, 3, 1):
                        picture = np.zeros((32, 64), np.uint8)
                        picture[16:, : 16 * bright] = 255
                        out.send(picture, epoch=epoch, sequence=bright, named_metadata={"lens": b"wide"})
                        got = results.receive(PATIENCE)
                        assert (got.epoch, got.sequence, got.named_metadata) == (epoch, bright, {"lens": b"wide"})
                        boxes = [[16 * x, 16, 16 * x + 16, 32] for x in range(bright)]
                        assert np.from_dlpack(got["boxes"]).tolist() == boxes
                        assert np.from_dlpack(got["scores"]).tolist() == [1] * bright
                        formats.append(got.format)
        assert all(f is formats[0] for f in formats)


def test_the_c_example(stream, compile_c):
    program = compile_c(ROOT / "examples" / "c" / "brightness.c")
    stream.pattern("--frames", 20)
    assert stream.start(program, stream.name, "slots=2").finish().splitlines() == [
        f"{n} {pattern(n, 4096).mean():.2f}" for n in range(20)
    ]
    assert "NAME=VALUE" in stream.start(program, stream.name, "slots", stderr=subprocess.STDOUT).finish(1)


@pytest.mark.parametrize("source", ["interface.c", "details.c"])
def test_the_c_interface(stream, compile_c, source):
    stream.start(compile_c(ROOT / "python" / "tests" / source), stream.name, stderr=subprocess.STDOUT).finish()


@pytest.fixture
def compile_c(tmp_path):
    def build(source):
        folder = penstock.__path__[0]
        flags = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-I", ROOT / "libpenstock"]
        link = ["-L", folder, "-lpenstock", f"-Wl,-rpath,{folder}", "-o", tmp_path / "program"]
        subprocess.run(["cc", *flags, source, *link], check=True)
        return tmp_path / "program"

    return build


@pytest.mark.parametrize("code", snippets.find(gpu=False))
def test_a_snippet(stream, code):
    snippets.run(stream, code)
