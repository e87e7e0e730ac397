"""The toolchain that .ci/install-rocm-toolchain assembles."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

ROCM = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moe_gemm-rocm")


def llvm(tool, *arguments, stdin=b""):
    command = [ROCM / "llvm" / "bin" / tool, *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[:3000]
    return result.stdout


def section(elf, name):
    with tempfile.NamedTemporaryFile() as file:
        llvm("llvm-objcopy", f"--dump-section={name}={file.name}", "-", os.devnull, stdin=elf)
        return Path(file.name).read_bytes()


def code_object(library, architecture="gfx942"):
    """The GPU's part of a compiled library."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(section(library, ".hip_fatbin"))
        target = f"--targets=hipv4-amdgcn-amd-amdhsa--{architecture}"
        files = (f"--input={file.name}", "--output=-")
        return llvm("clang-offload-bundler", "--unbundle", "--type=o", target, *files)


def link(object_file, *arguments):
    """A shared library for the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        part, whole = Path(folder, "part.o"), Path(folder, "whole.so")
        part.write_bytes(object_file)
        llvm("clang++", "-shared", "-fPIC", part, *arguments, "-o", whole)
        return whole.read_bytes()


def open_library(binary, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name, mode)
