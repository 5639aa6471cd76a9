"""The tests of the C++ kernels again, on builds for other processors than this one."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omnirun.kernels import native
from omnirun.system import machine
from tests.helpers import emulated_arm

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds the kernels with more flags, which override the usual ones. Processes started later use that build."""

    def build(flags, compiler=None):
        wrapper = tmp_path / "cxx"
        wrapper.write_text(f'#!/bin/sh\nexec {compiler or native.compiler()} "$@" {flags}\n')
        wrapper.chmod(0o755)
        monkeypatch.setenv("CXX", str(wrapper))
        monkeypatch.setenv("OMNIRUN_CACHE", str(tmp_path))
        native.build(native.library_path(), lambda done: None)

    return build


def check_kernels(*options):
    files = [TESTS / "kernels" / name for name in ("test_kernels.py", "test_fused.py", "test_logits.py")]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "not pytorch", *options]
    run = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]


def skip_without(flags):
    if not flags <= machine.cpu_flags():
        pytest.skip(f"this processor lacks {flags}")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("target", "needs"),
    [
        ("haswell", {"avx2"}),
        pytest.param("x86-64", set(), marks=pytest.mark.slow),
        pytest.param("haswell -mavxvnni", {"avx_vnni"}, marks=pytest.mark.slow),
        pytest.param("skylake-avx512", {"avx512bw"}, marks=pytest.mark.slow),
    ],
)
def test_the_build_for_an_older_processor(build, target, needs):
    skip_without(needs)
    build(f"-march={target}")
    check_kernels()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["skylake-avx512", "cascadelake", "sapphirerapids", "alderlake"])
def test_the_kernels_compile_for_a_newer_processor(build, target):
    """Portable intrinsics cannot show that the real ones exist on a processor, or that they take the same types."""
    build(f"-march={target}")
    assert native.library_path().exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "extensions",
    [
        pytest.param(["AVX512F"], id="skylake-avx512"),
        pytest.param(["AVX512F", "AVX512VNNI"], id="cascadelake"),
        pytest.param(["AVX512F", "AVX512VNNI", "AVX512BF16", "AVXVNNI"], id="sapphirerapids"),
        pytest.param(["AVXVNNI"], id="alderlake"),
    ],
)
def test_the_code_for_a_newer_processor_with_portable_intrinsics(build, extensions):
    skip_without({"avx2"})
    probe = [native.compiler(), "-E", "-x", "c++", "-include", "simde/x86/avx512/dpbf16.h", os.devnull]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs SIMDe 0.7.4 or later, from the Debian package libsimde-dev")
    macros = [f"-D__{name}__" for name in extensions]
    # At -O3, GCC takes minutes to split the unrolled loops' vectors into ones that this processor has.
    build(shlex.join(["-march=haswell", "-O1", "-Wno-psabi", f"-I{TESTS / 'helpers' / 'portable_x86'}", *macros]))
    check_kernels()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "core"), [("armv8-a", "cortex-a53"), ("armv8.2-a+dotprod", "neoverse-n1")])
def test_the_build_for_an_emulated_arm_processor(build, monkeypatch, target, core):
    if not (shutil.which(emulated_arm.COMPILER) and shutil.which(emulated_arm.EMULATOR)):
        pytest.skip("needs the Debian packages g++-aarch64-linux-gnu and qemu-user")
    if torch.__version__ < "2.13":
        pytest.skip("emulated_arm.cpp has the C interface of torch 2.13")
    monkeypatch.setenv("QEMU_CPU", core)  # This core refuses the instructions that came after the target.
    monkeypatch.setattr(native, "link", emulated_arm.link)
    build(f"-march={target}", emulated_arm.COMPILER)
    check_kernels("-p", emulated_arm.__name__)
