"""The examples, and those of the docs' snippets that need no GPU."""

import subprocess
import sys

import numpy as np
import pytest
import snippets
from support import ROOT, pattern

import penstock


def test_the_python_example(stream, tmp_path):
    stream.producer("pattern:video", "--video-layout", "64x64:mono", "--fps", 50)
    stream.start(sys.executable, ROOT / "examples" / "python" / "motion.py", stream.name, f"{stream.name}.motion")
    stream.start("consumer", f"{stream.name}.motion", tmp_path / "out.npy", "--frames", 10, "--memory", "host").finish()
    motion = np.load(tmp_path / "out.npy")
    assert (motion.shape, motion.dtype) == ((10, 8, 8), np.float32)
    assert (motion == 0).mean() > 0.5  # only a band moves
    assert motion.max() > 0


def test_the_c_example(stream, compile_c):
    program = compile_c(ROOT / "examples" / "c" / "brightness.c")
    stream.pattern("--frames", 20)
    assert stream.start(program, stream.name, "slots=2").finish().splitlines() == [
        f"{n} {pattern(n, 4096).mean():.2f}" for n in range(20)
    ]
    assert "NAME=VALUE" in stream.start(program, stream.name, "slots", stderr=subprocess.STDOUT).finish(1)


def test_the_c_interface(stream, compile_c):
    stream.start(compile_c(ROOT / "python" / "tests" / "interface.c"), stream.name, stderr=subprocess.STDOUT).finish()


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
