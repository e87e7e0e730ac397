"""Compiles every kernel family for one GPU, which need not be there, and prints facts as JSON.

It is a program of its own, since a process that interprets kernels cannot compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton

from moe_gemm.kernels.triton import PLANNERS, launch
from moe_gemm.kernels.triton.target import Target
from tests.support.problems import FAMILIES, Maker

TARGETS = {
    "sm_80": Target("cuda", 80, sms=108, shared=166912),
    "sm_90": Target("cuda", 90, sms=132, shared=232448),
    "sm_100": Target("cuda", 100, sms=148, shared=232448),
    "gfx942": Target("hip", "gfx942", sms=304, shared=65536),
}
SHAPES = {
    "large": ((1024,) * 128, 0, 1536, 2048),
    "decode": ((4,) * 128, 0, 1536, 2048),
    "unaligned": ((70, 0, 3), 5, 98, 77),
}
CASES = [
    *(f"large/{name}" for name in FAMILIES),
    *(
        f"decode/{name}"
        for name in ("up_swiglu", "down_dgrad_swiglu", "fp8", "fp8_transposed", "int4", "route")
    ),
    *(f"unaligned/{name}" for name in ("dgrad", "wgrad")),
]


def dump(kernel, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True)


def overlaps_steps(sass):
    """Whether the loop goes on to its next step while MMAs still run."""
    after_mmas = sass.rpartition("GMMA.")[2]
    waits = re.findall(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", after_mmas.partition(" BRA ")[0])
    return bool(waits) and "0x0" not in waits


def facts(kernel):
    hopper = kernel.metadata.target.arch == 90
    sass = dump(kernel, "-sass") if hopper else ""
    code = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    return {
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "stack": int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1]) if hopper else None,
        "overlaps_steps": overlaps_steps(sass),
        "mma_reads_registers": bool(re.search(r"GMMA\S+ R\d+, R\d+, gdesc", sass)),
        "assertions": re.findall(r'tt\.assert [^"]*"([^"]*)"', kernel.asm["ttir"]),
        "instructions": sorted(set(re.findall(r"^\s*(?:@\S+ )?([a-z][\w.]+)", code, re.MULTILINE))),
    }


def kernels(target, family, sizes, tail, n, k):
    """By name, and none if the problem is declined. A plan keeps the last tile that it tried."""
    problem = FAMILIES[family](
        Maker(sizes, tail, n, k, "meta", fp8=target.fp8 or torch.float8_e4m3fn)
    )
    with mock.patch.object(launch, "build", wraps=launch.build) as build:
        PLANNERS[type(problem)](problem, target)
    built = [launch.build(*call.args) for call in build.call_args_list]
    return {kernel.name: facts(kernel) for kernel in built}


def main(arch):
    target, results = TARGETS[arch], {}
    for case in CASES:
        shape, family = case.split("/")
        results[case] = kernels(target, family, *SHAPES[shape])
    for family in ("fprop", "wgrad", "up_swiglu", "group_sum", "route", "combine"):
        results[f"other/{family}"] = kernels(target, family, (2001,) * 33, 2, 2000, 2056)
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
