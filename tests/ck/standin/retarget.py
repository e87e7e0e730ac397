"""Turns the LLVM IR of gfx942 code into x86-64 code that calls the models in intrinsics.cpp."""

import re
from pathlib import Path

from tests.ck import toolchain

KERNELS = ("moe_gemm_ck_spans", "moe_gemm_ck_product")

# The CPU has one address space, and none of the GPU's attributes or calling conventions.
_REWRITES = (
    (r"(?m)^(target |attributes #|!llvm\.module\.flags).*\n", ""),
    (r",? addrspace\(\d\)| #\d+\b| amdgpu_kernel| (protected|hidden|dso_local)(?= )", ""),
    (r" byref\([^)]*\)| immarg| syncscope\(\"[^\"]*\"\)", ""),
    (r"\baddrspacecast\b", "bitcast"),
    (r"@llvm\.(amdgcn[\w.]+)", lambda match: "@" + match[1].replace(".", "_")),
)


def to_x86(ir):
    """An object file."""
    ir = ir.decode()
    for pattern, replacement in _REWRITES:
        ir = re.sub(pattern, replacement, ir)
    target = ("-mtriple=x86_64-linux-gnu", "-mcpu=x86-64-v3", "-relocation-model=pic")
    return toolchain.llvm("llc", *target, "-O1", "-filetype=obj", "-o", "-", stdin=ir.encode())


def kernels_ir(library):
    """The optimized kernels of a library that was built with its bitcode embedded."""
    bitcode = toolchain.section(toolchain.code_object(library), ".llvmbc")
    # Without HIP's definition, a failed assertion goes to the C library's, which also aborts.
    bitcode = toolchain.llvm("llvm-extract", "--delete", "--func=__assert_fail", stdin=bitcode)
    return toolchain.llvm(
        "opt",
        "-S",
        "-passes=internalize,globaldce,default<O2>",
        f"-internalize-public-api-list={','.join(KERNELS)}",
        stdin=bitcode,
    )


def intrinsics_ir():
    target = ("--target=amdgcn-amd-amdhsa", "-mcpu=gfx942", "-nogpulib")
    source = Path(__file__).with_name("intrinsics.cpp")
    return toolchain.llvm(
        "clang++", *target, "-std=c++20", "-O2", "-S", "-emit-llvm", source, "-o", "-"
    )
