"""Builds the Go library and the C extension. It needs the whole checkout, Go and a C compiler."""

import os
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent.parent
STAMP = os.environ.get("PENSTOCK_VERSION", "")  # set for a release, such as v1.2.3
VERSION = STAMP.removeprefix("v") or "0.dev0"


class BuildWithGo(build_ext):
    def build_extensions(self):
        # Python's own link command may name its installation's folders, which other machines lack.
        self.compiler.linker_so = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-s"]
        super().build_extensions()

    def run(self):
        super().run()
        package = Path(self.get_ext_fullpath("penstock._native")).resolve().parent
        (package / "_version.py").write_text(f'__version__ = "{self.distribution.get_version()}"\n')
        flags = f"-ldflags=-s -w -X github.com/penstock-go/penstock/internal/base/version.stamp={STAMP}"
        library = package / "libpenstock.so"
        command = ["go", "build", "-buildmode=c-shared", "-buildvcs=false", flags, "-o", library, "./libpenstock"]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "CGO_ENABLED": "1"}, check=True)
        library.with_suffix(".h").unlink(missing_ok=True)  # the header that cgo generates


setup(
    version=VERSION,
    cmdclass={"build_ext": BuildWithGo},
    ext_modules=[
        Extension(
            "penstock._native",
            sources=sorted(str(path) for path in Path("native").glob("*.c")),
            depends=[*map(str, Path("native").glob("*.h")), "../libpenstock/penstock.h"],
            include_dirs=["../libpenstock"],
            extra_compile_args=[
                "-std=gnu11",
                "-O2",
                "-Wall",
                "-Wextra",
                "-Wno-unused-parameter",
                "-fvisibility=hidden",
            ],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
