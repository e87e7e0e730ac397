"""Stress runs for a GPU, started by hand: `python -m tests.stress --help`.

For memory and race checks, give each tensor an allocation of its own:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck \\
        --report-api-errors no python -m tests.stress --part sanitizer

API errors are left out because cuda-bindings probes the driver for functions that it may lack.
"""

import argparse
import contextlib
import errno
import itertools
import math
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from moe_gemm.kernels.contract import (
    Activate,
    ActivateBackward,
    Address,
    Label,
    QuantizeColumns,
    QuantizeRows,
    Route,
    Spread,
)
from moe_gemm.operators import fp8
from tests.conformance import cases, formats
from tests.support import checks, inputs, machine
from tests.support.machine import ON_GPU, sized
from tests.support.memory import Guarded
from tests.support.spies import intercepted, recorded_builds

DTYPE = torch.bfloat16
MOST_FAILURES = 5  # reported by each process before it gives up
OUTPUTS = {
    Route: ("sizes", "token", "row", "row_weights"),
    Spread: ("out", "dots"),
    Address: ("destinations", "counts"),
    Label: ("out_ids", "out_weights"),
    QuantizeRows: ("out", "scale"),
    QuantizeColumns: ("out", "scale", "padded_sizes"),
    Activate: ("h",),
    ActivateBackward: ("a", "dots"),
}


def launch_between_guard_bands(launch, problem):
    moved = []

    def with_guards(record):
        fields = {}
        for name in OUTPUTS.get(type(record), ("out",)):
            if (tensor := getattr(record, name)) is not None:
                guarded = Guarded(tensor.shape, tensor.dtype, strides=tensor.stride())
                fields[name] = guarded.tensor.copy_(tensor)
                moved.append((tensor, guarded))
        if getattr(record, "epilogue", None) is not None:
            fields["epilogue"] = with_guards(record.epilogue)
        return record._replace(**fields)

    launch(with_guards(problem))
    for tensor, guarded in moved:
        tensor.copy_(guarded.tensor)
        guarded.assert_intact()


def draw(rng, backends):
    """The arguments of `check_case`."""
    backend, entry = rng.choice(backends), rng.choice(cases.ENTRIES)
    format = "full" if entry == "ops" else rng.choice(("full", *formats.FORMATS))
    dtype = rng.choices(machine.dtypes(backend)[:2], (4, 1))[0]
    step = 8 if format == "full" else 16
    least = 64 if entry in cases.LAYERS else step  # errors in narrower layers vary too much
    n, k = (rng.randrange(least, rng.choice(sized((81,), (129, 321, 769))), step) for _ in "nk")
    if rng.random() < 0.05:
        n, k, backend = (
            n + rng.choice((1, 3, 7)),
            k + rng.choice((1, 5)),
            machine.for_unaligned(backend),
        )
    tiles = sized((0, 16, 32), (0, 0, 16, 32, 64, 128, 192, 256, 512))
    sizes = [max(0, rng.choice(tiles) + rng.randint(-3, 3)) for _ in range(rng.randint(1, 6))]
    if ON_GPU and rng.random() < 0.03:  # long enough for a wgrad to cut it
        sizes[rng.randrange(len(sizes))] = rng.randint(6000, 20000)
    options = {"tail": rng.choice((0, 1, 131)), "bias": rng.random() < 0.3, "backend": backend}
    options["num_sms"] = rng.choice((None, None, None, 1, 2, 3, 7))
    if format == "int4":
        options["group_size"] = rng.choice((32, 64, 128, 256))
    if entry in cases.LAYERS and format == "full":
        options["activation"] = rng.choice(("swiglu", "swiglu_gpt_oss", "relu2"))
    return (entry, format, dtype, sizes, n, k), options


def check_case(entry, format, *shape, **options):
    if entry not in cases.LAYERS:
        formats.check_product(entry, format, *shape, **options)
    elif format in formats.FP8_FORMATS:
        # Twice the suite's bound: among thousands of cases, some expert's one token is unlucky.
        formats.check_within(formats.build(entry, format, *shape, **options), 2 * formats.FP8_LAYER)
    else:
        formats.build(entry, format, *shape, **options).check()


def fp8_wgrad(wanted):
    return mock.patch.object(fp8, "wgrad_pays", lambda *shape: wanted)


def check_seeds(seeds, backends, deadline):
    """Returns how many cases ran, and a report of each that failed."""
    torch.set_num_threads(1)
    ran, failures = 0, []
    with intercepted(launch_between_guard_bands):
        for seed in itertools.takewhile(lambda _: time.time() < deadline, seeds):
            arguments, options = draw(random.Random(seed), backends)
            torch.manual_seed(seed)
            ran += 1
            try:
                with fp8_wgrad(seed % 2 == 1):
                    check_case(*arguments, **options)
            except Exception as error:
                failures.append(f"--seed {seed} --cases 1: {arguments} {options}\n  {error!r:.500}")
                if len(failures) == MOST_FAILURES or isinstance(error, torch.AcceleratorError):
                    break
    # At once, since another process may never end.
    print(f"  seeds from {seeds.start}: {ran} ran, {len(failures)} failed", flush=True)
    return ran, failures


def new_processes(count):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)


def random_cases(args):
    """Random entry points, formats and shapes, on dirty memory, with guard bands around outputs."""
    seeds, count = range(args.seed, args.seed + args.cases), min(args.processes, args.cases)
    shares = [seeds[start::count] for start in range(count)]
    check = partial(check_seeds, backends=args.backend, deadline=time.time() + args.seconds)
    with new_processes(count) as pool:
        results = list(pool.map(check, shares))
    ran, failures = sum(ran for ran, _ in results), [f for _, found in results for f in found]
    assert not failures, f"{len(failures)} of {ran} cases failed:\n" + "\n".join(failures)
    assert ran, "no case started in time"
    return f"{ran} of {args.cases} cases"


def sanitizer(args):
    """One small ragged case for each family of kernels."""
    families = [
        *itertools.product(("stacked", "moe_experts"), formats.FORMATS),
        *((entry, "full") for entry in ("padded", "cat", "route")),
    ]
    # With two multiprocessors each takes several tiles, which is when races show.
    small = *sized(([5, 0, 17], 16, 32), ([5, 0, 131], 144, 272)), 2
    kinds = [(*family, *small) for family in families]
    kinds += [("stacked", "full", [5, 0, 6500], 64, 32, 8)] * ON_GPU  # its wgrad is cut into parts
    for backend, (entry, format, *shape, num_sms) in itertools.product(args.backend, kinds):
        print(f"  {backend} {entry} {format}", flush=True)
        case = formats.build(
            entry, format, machine.dtypes(backend)[0], *shape, num_sms=num_sms, backend=backend
        )
        with fp8_wgrad(True):
            assert all(tensor.cpu().isfinite().all() for tensor in case.run().values())
    return f"{len(args.backend) * len(kinds)} cases"


def changing_token_counts(args):
    """Many steps of a layer: memory stays flat, and nothing new is compiled."""
    most, experts, width = sized((40, 4, 32), (4096, 16, 512))
    index = inputs.top_k_index(most, experts, 2)
    tensors, dy = inputs.expert_inputs(index, experts, width, width, DTYPE)

    def step(tokens):
        cut = {name: tensors[name][:tokens] for name in ("x", "top_k_weights")}
        checks.evaluate(partial(cases.moe_experts, index[:tokens]), tensors | cut, dy[:tokens])

    def memory():
        time.sleep(0.1)  # autograd's thread holds the last gradients until it gets the GIL
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), host

    for tokens in torch.logspace(1, 0, sized(4, 200), base=most).round().int().unique().tolist():
        step(tokens)
    before, rng = memory(), random.Random(args.seed)
    with recorded_builds() as builds:
        for _ in range(args.steps):
            step(rng.randint(1, most))
    held, reserved, host = (now - then for now, then in zip(memory(), before, strict=True))
    summary = (
        f"{args.steps} steps; bytes gained: {held} held, {reserved} reserved, {host} on the host"
    )
    assert not builds, f"compiled after the warm-up: {builds}"
    assert held <= 0 and reserved <= 2**26 and host <= 2**27, summary
    return summary


def two_threads(args):
    """Two threads, each on its own stream, get the bits that one thread gets."""
    shapes = sized([([9, 0, 5], 32, 32)], [([900, 0, 1500], 512, 512), ([1, 0, 3], 256, 4096)])
    kinds = list(itertools.product(("stacked", "cat", "moe_experts"), formats.FORMATS, shapes))
    work = [[formats.build(e, f, DTYPE, *shape) for e, f, shape in kinds] for _ in range(2)]
    expected = [[case.run() for case in own] for own in work]
    rounds = sized(1, 10)

    def repeat(own, wanted):
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else contextlib.nullcontext():
            results = [case.run() for case in own * rounds]  # no sync, so that the streams overlap
            for result, serial in zip(results, wanted * rounds, strict=True):
                checks.assert_all_equal(result, serial)

    if ON_GPU:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, work, expected))
    return f"{2 * rounds * len(kinds)} steps"


def out_of_memory(args):
    """Memory runs out at one point of a step after another; then the step works."""
    if not ON_GPU:
        return "skipped, as it needs a GPU"
    case = cases.build("moe_experts", DTYPE, [4000] * 8, 1024, 1024)
    expected, total = case.run(), torch.cuda.mem_get_info()[1]
    try:
        for failures in range(200):
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved() + failures * 2**24
            torch.cuda.set_per_process_memory_fraction(allowed / total)
            with contextlib.suppress(torch.OutOfMemoryError):
                result = case.run()
                break
        else:
            raise AssertionError("the step never fitted")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures, "memory never ran out"
    checks.assert_all_equal(result, expected)
    return f"right after {failures} failures"


def train_with_cache(state):
    warnings.filterwarnings("error", "moe_gemm")  # a fall to a slower back end
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        cache = Path(folder, "cache")
        if state == "full":
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            stack.enter_context(mock.patch.object(Path, "write_bytes", side_effect=full))
        else:
            cache.touch()  # nothing can be made under a file, even by root
        os.environ["MOE_GEMM_CACHE_DIR"] = str(cache / "kernels")
        cases.build("stacked", DTYPE).check()


def unusable_cache(args):
    """A cache folder that is full, or cannot be written, does not stop training."""
    with new_processes(min(2, args.processes)) as pool:
        list(pool.map(train_with_cache, ("full", "unwritable")))
    return "full and unwritable"


PARTS = {
    "random": random_cases,
    "sanitizer": sanitizer,
    "steps": changing_token_counts,
    "threads": two_threads,
    "memory": out_of_memory,
    "cache": unusable_cache,
}


def main(argv=None):
    parser = argparse.ArgumentParser(
        prog="python -m tests.stress",
        epilog="\n".join(f"{name}: {part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--backend", action="append", help="for the random and sanitizer parts")
    parser.add_argument("--cases", type=int, default=sized(200, 10_000))
    parser.add_argument("--seconds", type=float, default=math.inf, help="for the random cases")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first random case")
    parser.add_argument("--processes", type=int, default=sized(1, 14))
    args = parser.parse_args(argv)
    if min(args.cases, args.steps, args.processes) < 1:
        parser.error("--cases, --steps and --processes must be at least 1")
    args.backend = args.backend or sized(["reference"], machine.backends()[:-1])
    failed = False
    for name in args.part or PARTS:
        start = time.monotonic()
        torch.manual_seed(args.seed)
        try:
            outcome = f"passed: {PARTS[name](args)}"
        except Exception:
            failed, outcome = True, f"FAILED\n{traceback.format_exc()}"
        print(f"{name} ({time.monotonic() - start:.0f} s) {outcome}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
