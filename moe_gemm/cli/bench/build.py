"""Fills the kernel caches for a run, in parallel processes."""

import contextlib
import itertools
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from tqdm import tqdm

from moe_gemm.cli.bench.harness import describe, synchronize
from moe_gemm.cli.bench.suites import Selection

NOTHING_TO_BUILD = {"loop", "dense", "grouped_mm", "scaled_mm", "fbgemm", "transformers", "batched"}
NOTHING_TO_BUILD |= {"peft", "sonicmoe"}  # SonicMoE would keep timings taken on a shared GPU


def build(selection: Selection, tables: list[str], jobs: int) -> int:
    """Calls each contender that compiles once, at full size. Returns how many failed."""
    tasks = [
        (table, index, name)
        for table in tables
        for index, case in enumerate(selection.cases(table))
        for name in case.contenders
        if name not in NOTHING_TO_BUILD and case.clock != "own"
    ]
    # Neighbours share kernels and sizes: mixed, they repeat fewer builds and need less memory.
    random.Random(0).shuffle(tasks)
    tasks.sort(key=lambda task: (task[2] != "compiled", task[0] != "layer.step"))  # slowest first
    context, failures = multiprocessing.get_context("spawn"), 0
    with ProcessPoolExecutor(jobs, context, initializer=_use_one_core) as pool:
        futures = [pool.submit(_call_once, selection, *task) for task in tasks]
        for future in tqdm(as_completed(futures), "building", len(futures), disable=None):
            if failure := future.exception() or future.result():
                failures += 1
                tqdm.write(str(failure))
    print(f"Built for {len(tasks) - failures} of {len(tasks)} calls.", flush=True)
    return failures


def _use_one_core() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)


def _call_once(selection: Selection, table: str, index: int, name: str) -> str | None:
    case = next(itertools.islice(selection.cases(table), index, None))
    title = " ".join([table, *case.labels.values(), name])
    try:
        case.contenders[name](case.data)()
        synchronize(selection.device)
        failure = None
    except Exception as error:
        failure = f"{title}: {describe(error)}"
    del case
    with contextlib.suppress(RuntimeError):  # after a fault, which `failure` reports
        torch.cuda.empty_cache()
    return failure
