"""Streams, host syncs, CUDA graphs, device assertions and memory."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.conformance import cases, formats
from tests.support import checks, machine
from tests.support.spies import recorded_builds

pytestmark = pytest.mark.gpu

BACKENDS = [name for name in machine.backends() if name != "reference"]  # its loop is on the host
LOW_PRECISION = [(e, f) for e in ("stacked", "moe_experts") for f in formats.FORMATS[1:]]
EVERYTHING = [(entry, "full") for entry in cases.ENTRIES] + LOW_PRECISION


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("entry", cases.ENTRIES)
def test_no_host_sync(backend, dtype, entry):
    case = cases.build(entry, dtype, backend=backend)
    with no_host_sync():
        result = case.run()
    checks.assert_all_equal(result, case.run())


@pytest.mark.parametrize("entry", ["stacked", "cat"])
def test_tables_from_the_host_do_not_wait_for_the_gpu(backend, half, entry):
    case = cases.build(entry, half, backend=backend)
    expected = case.expected()
    case.routing = cases.SIZES
    with no_host_sync():
        case.run()
    # Torch's debug mode cannot see a wait inside the driver.
    torch.cuda._sleep(2**31)  # cycles: a second or more
    busy = torch.cuda.current_stream().record_event()
    result = case.run()
    assert not busy.query()
    checks.assert_all_equal(result, expected)


@pytest.mark.parametrize(("entry", "format"), EVERYTHING)
def test_a_graph_replays_with_new_sizes_and_values(backend, half, entry, format):
    listed = entry in ("list", "cat", "linear")  # their sizes are shapes, which a graph fixes
    first, second = ([40, 0, 17, 7], 6), ([3, 33, 0, 21], 13)
    case, other = (
        formats.build(entry, format, half, sizes, tail=tail, backend=backend)
        for sizes, tail in (first, first if listed else second)
    )
    with no_host_sync():  # a sync inside the capture would spoil the tests that follow
        case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    case.routing.copy_(other.routing)
    case.dy.copy_(other.dy)
    for name, tensor in case.tensors.items():
        tensor.copy_(other.tensors[name])
    expected = case.run()
    for _ in range(2):
        for tensor in replayed.values():
            tensor.fill_(torch.nan)
        graph.replay()
        checks.assert_all_equal(replayed, expected)


@pytest.mark.parametrize(("entry", "format"), EVERYTHING)
def test_work_is_queued_on_the_current_stream(backend, half, entry, format):
    case = formats.build(entry, format, half, backend=backend)
    expected = case.run()
    values = {name: tensor.clone() for name, tensor in case.tensors.items()}
    for tensor in case.tensors.values():
        tensor.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would run first, and read NaN
        for name, tensor in case.tensors.items():
            tensor.copy_(values[name])
        result = case.run()
    torch.cuda.synchronize()
    checks.assert_all_equal(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("entry", cases.ENTRIES)
def test_tensors_off_the_current_device(backend, half, entry):
    with torch.cuda.device(1):
        case = cases.build(entry, half, backend=backend)
        expected = case.run()
    checks.assert_all_equal(case.run(), expected)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("entry", ["stacked", "moe_experts"])
def test_a_new_row_count_builds_and_times_nothing(backend, half, entry):
    def step(rows):
        case = cases.build(entry, half, [rows - 300, 100, 0, 200], tail=0, backend=backend)
        with no_host_sync():  # a timing run would have to wait
            case.run()

    for rows in (1000, 4097):
        step(rows)
    with recorded_builds() as builds:
        for rows in (1001, 1008, 1002, 4098, 4112):
            step(rows)
    assert not builds


def peak_beyond_results(case, frozen=()):
    # Autograd's own thread would hold the results until it next got the GIL.
    with torch.autograd.set_multithreading_enabled(False):
        case.run(frozen)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = sum(tensor.nbytes for tensor in case.run(frozen).values())
    assert torch.cuda.memory_allocated() <= before + 2**16, "something was kept"
    return torch.cuda.max_memory_allocated() - before - results


@pytest.mark.parametrize("entry", ["ops", "stacked", "padded"])
def test_workspace_is_small_beside_the_results(backend, half, entry):
    case = cases.build(entry, half, [1000, 0, 1100, 900] * 4, 1024, 1024, backend=backend)
    assert peak_beyond_results(case) < case.tensors["weight"].nbytes / 4


@pytest.mark.parametrize("format", ["full", "int4"])
@pytest.mark.parametrize("entry", ["stacked", "cat", "moe_experts"])
def test_weights_are_read_in_place(backend, half, entry, format):
    case = formats.build(entry, format, half, [4] * 16, 1024, 2048, backend=backend)
    half_a_copy = 16 * 1024 * 2048 * half.itemsize / 2
    assert peak_beyond_results(case, frozen=case.weights) < half_a_copy


PRELUDE = """
import sys, torch, moe_gemm
backend = sys.argv[1]
x = torch.ones(12, 64, dtype=torch.bfloat16, device="cuda")
weight = x.new_ones(3, 64, 64)
ints = lambda values: torch.tensor(values, device="cuda")
"""
BAD_VALUES = {
    "offsets as sizes": ("group_sizes", "moe_gemm.grouped_linear(x, weight, ints([4, 8, 12]), "),
    "negative size": ("group_sizes", "moe_gemm.ops.wgrad(x, x, ints([4, -1, 4]), "),
    "size past int32": ("group_sizes", "moe_gemm.ops.fprop(x, weight, ints([2**32, 1, 1]), "),
    "overfull slab": (
        "valid_rows",
        "moe_gemm.grouped_linear_padded(x.view(3, 4, 64), weight, ints([1, 5, 1]), ",
    ),
    "too few slots": (
        "max_slots",
        "moe_gemm.moe_experts(x, weight, weight[..., :32], ints([[1]] * 12), x[:, :1], "
        "max_slots=11, ",
    ),
    "no slots": (
        "max_slots",
        "moe_gemm.moe_experts(x, weight, weight[..., :32], ints([[1]] * 12), x[:, :1], "
        "max_slots=0, ",
    ),
    "unknown expert": (
        "top_k_index",
        "moe_gemm.moe_experts(x, weight, weight[..., :32], ints([[4]] * 12), x[:, :1], ",
    ),
}


@pytest.mark.parametrize("fault", BAD_VALUES)
def test_bad_values_on_the_device_raise_an_assertion_that_names_them(backend, fault):
    name, call = BAD_VALUES[fault]
    script = f"{PRELUDE}\n{call}backend=backend)\ntorch.cuda.synchronize()"
    process = subprocess.run(  # an assertion ends the CUDA context
        [sys.executable, "-c", script, backend],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert process.returncode != 0
    assert re.search(f"Assertion.*{name}", process.stdout), process.stdout[-2000:]
    assert "illegal" not in process.stdout
