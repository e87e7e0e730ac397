"""The command line. Benchmarks run at a tiny size, and nothing here asserts a time."""

import json
import math
import os
import sys
from collections import OrderedDict

import pytest
import torch

from moe_gemm import cli
from moe_gemm.cli.bench import suites, sweep, targets
from moe_gemm.cli.bench.data import SMALL
from moe_gemm.cli.bench.harness import Case, Measurement
from moe_gemm.kernels import cutlass, dispatch
from moe_gemm.kernels.ck import build, gpu
from tests.support import machine

on_cpu = pytest.mark.skipif(machine.ON_GPU, reason="on a GPU, run the command itself")


def bench(folder, *arguments):
    status = cli.main(["bench", *arguments, "--tiny", "--repeats", "1", "--out", str(folder)])
    return status, json.loads((folder / "results.json").read_text())["rows"]


def measure(**contenders):
    data = suites.Selection(torch.device(machine.DEVICE), tiny=True).product(SMALL)
    measurement = Measurement(Case({}, data, contenders, lambda p: lambda: p.x), repeats=2)
    assert measurement.run()
    return measurement.results


def layer_row(**results):
    return {"table": "layer.step", "labels": {"workload": "mixtral-8x7b"}, "results": results}


def back_ends(capsys):
    """What `info` says of each."""
    assert cli.main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    return dict(line.split(maxsplit=3)[2:] for line in lines if line.startswith("back end"))


def test_info_says_why_a_back_end_is_missing(capsys):
    states = back_ends(capsys)
    assert states["reference"] == "available"
    assert states["cutlass" if torch.version.hip else "ck"].startswith("unavailable: it needs")


def test_info_names_each_missing_part_of_rocm(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Gpu("gfx942", 304))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    for part in (tmp_path / build._COMPILER, tmp_path / build._CK_HEADER):
        assert back_ends(capsys)["ck"].startswith(f"unavailable: {part} is missing")
        part.parent.mkdir(parents=True)
        part.touch()
    assert back_ends(capsys)["ck"] == "available"


def test_info_names_a_missing_cutlass_toolchain(capsys, monkeypatch):
    monkeypatch.setattr(cutlass, "unavailable", lambda device: None)
    monkeypatch.delitem(sys.modules, "moe_gemm.kernels.cutlass.build", raising=False)
    monkeypatch.setitem(sys.modules, "cuda", None)
    state = back_ends(capsys)["cutlass"]
    assert state.startswith("unavailable:") and "cuda" in state


@on_cpu
def test_check_passes(capsys):
    assert cli.main(["check"]) == 0
    assert "8 passed, 0 failed" in capsys.readouterr().out


@on_cpu
def test_check_catches_a_wrong_gradient(monkeypatch, capsys):
    run = dispatch.plan

    def plan(problem, backend=None):
        planned = run(problem, backend)

        def launch(problem):
            planned.launch.run(problem)
            if isinstance(problem, dispatch.Wgrad) and problem.out.dtype == torch.float16:
                problem.out[0] *= 1.05

        return planned._replace(launch=planned.launch._replace(run=launch))

    monkeypatch.setattr(dispatch, "plan", plan)
    monkeypatch.setattr(dispatch, "cache", OrderedDict())
    assert cli.main(["check"]) == 1
    assert "7 passed, 1 failed" in capsys.readouterr().out


@on_cpu
@pytest.mark.parametrize("table", suites.TABLES)
def test_every_table_runs(table, tmp_path):
    only = ["--only", "warm"] if table == "layer.startup" else []
    status, rows = bench(tmp_path, table, "--workloads", "qwen3-30b-a3b", *only)
    results = [result for row in rows for result in row["results"].values()]
    assert [result["failure"] for result in results if "failure" in result] == []
    assert status == 0 and results and all(result["us"] > 0 for result in results)
    assert f"## {table}, microseconds" in (tmp_path / "results.md").read_text()
    assert not any(math.isnan(verdict.value) for verdict in targets.judge(rows))


@on_cpu
def test_the_full_sweep_runs_every_interface(tmp_path):
    arguments = ["--workloads", "odd-widths", "--full", "--contenders", "ours", "--only", "bf16"]
    status, rows = bench(tmp_path, "sweep.shapes", *arguments)
    assert status == 0
    assert {row["labels"]["interface"] for row in rows} == {v[0] for v in sweep.VARIANTS}


def test_the_default_sweep_has_every_variant():
    cases = suites.Selection(torch.device("cpu"), tiny=True).cases("sweep.shapes")
    assert {(*case.labels.values(),)[1:] for case in cases} == set(sweep.VARIANTS)


@on_cpu
def test_resume_and_redraw(tmp_path):
    arguments = ["gemm.products", "--shape", "9,128,64,3,2", "--skip", "fp16", "grouped_mm"]
    _, first = bench(tmp_path, *arguments, "--only", "wgrad")
    _, rows = bench(tmp_path, *arguments, "--resume")
    assert len(first) == 2 and len(rows) == 6 and rows[:2] == first
    assert list(rows[0]["results"]) == ["ours", "loop", "dense"]
    with pytest.raises(SystemExit, match="expected a run on .*, got .*tiny shapes"):
        cli.main(["bench", *arguments, "--resume", "--out", str(tmp_path)])
    drawn = [tmp_path / "results.md", tmp_path / "gemm.products.png"]
    before = [path.read_bytes() for path in drawn]
    for path in drawn:
        path.unlink()
    assert cli.main(["bench", "--redraw", str(tmp_path / "results.json")]) == 0
    assert [path.read_bytes() for path in drawn] == before


@on_cpu
def test_build_only_times_nothing(tmp_path, capsys):
    arguments = ["parallel.main_grad", "--build-only", "--out", str(tmp_path)]
    assert cli.main(["bench", *arguments]) == 0
    assert "4 of 4 calls" in capsys.readouterr().out and not any(tmp_path.iterdir())


@on_cpu
def test_a_fault_restarts_the_run_without_its_cause(tmp_path, monkeypatch):
    def lost(*arguments, **options):
        raise RuntimeError("illegal memory access")

    def execv(program, arguments):
        raise SystemExit(arguments[-1])

    arguments = ["parallel.main_grad", "--resume"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        patch.setattr(suites.products.moe_gemm.ops, "wgrad", lost)
        patch.setattr(torch, "rand", lost)
        patch.setattr(os, "execv", execv)
        bench(tmp_path, *arguments)
    status, rows = bench(tmp_path, *arguments)
    assert status == 1 and [list(row["results"]) for row in rows] == [["ours"], ["add"]]


def test_a_bad_contender_is_reported_and_the_rest_go_on():
    results = measure(
        raises=lambda p: lambda: p.x[10**6],
        nan=lambda p: lambda: p.x * math.nan,
        last_row=lambda p: lambda: torch.cat([p.x[:-1], 9 * p.x[-1:]]),
        right=lambda p: p.x.clone,
    )
    assert results["raises"]["failure"].startswith("IndexError")
    assert all(results[name]["failure"].startswith("wrong") for name in ("nan", "last_row"))
    assert results["right"].keys() == {"error", "us", "repeats"}


@pytest.mark.parametrize(
    ("ours", "met"), [({"us": 102}, True), ({"us": 104}, False), ({"us": 1, "failure": ""}, False)]
)
def test_a_target_is_met_only_by_a_right_result_within_it(ours, met):
    (verdict,) = targets.judge([layer_row(ours=ours, dense={"us": 100})])
    assert verdict.met == met and verdict.bound == 1.03


def test_the_roofline_takes_the_longer_time_of_each_step():
    dense = {"us": 100, "steps": [(0.75, 10), (0.25, 40), (0, 5)]}
    assert targets.roofline_share(layer_row(ours={"us": 150}, dense=dense)) == (75 + 40 + 5) / 150


def test_a_failed_peer_gives_no_verdict():
    assert not list(targets.judge([layer_row(ours={"us": 1}, sonicmoe={"us": 9, "failure": ""})]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gem"], "got 'gem'"),
        (["--skip", "compield"], "got 'compield'"),
        (["--shape", "8,16,16,2,3"], "top_k <= experts"),
        (["--repeats", "0"], "positive integer"),
        (["decode", "--only", "wgrad"], "no case"),
        (["--redraw", "missing.json"], "missing.json"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["bench", *arguments])
    assert message in f"{stop.value} {capsys.readouterr().err}"
