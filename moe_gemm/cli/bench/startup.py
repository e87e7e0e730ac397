"""The first forward and backward of a new process, with an empty or a warm kernel cache."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

from moe_gemm.cli.bench.data import Routed
from moe_gemm.cli.bench.harness import Call, Setup, synchronize


def first_step(data: Routed, setup: Setup, warm: bool) -> Call:
    if warm:
        setup(data)()  # fills the usual cache

    def run() -> float:
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as empty, ProcessPoolExecutor(1, context) as pool:
            without_tensors = replace(data)
            return pool.submit(_seconds, without_tensors, setup, None if warm else empty).result()

    return run


def _seconds(data: Routed, setup: Setup, cache: str | None) -> float:
    if cache:
        os.environ.update(MOE_GEMM_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    call = setup(data)
    # torch's own first backward loads modules and starts threads, whatever the layer.
    one = torch.ones(1, device=data.device, requires_grad=True)
    torch.autograd.grad(one * 2, one, torch.ones_like(one))
    synchronize(data.device)
    start = time.perf_counter()
    call()
    synchronize(data.device)
    return time.perf_counter() - start
