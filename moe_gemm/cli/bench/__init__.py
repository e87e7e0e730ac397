"""`bench`: times moe_gemm beside its peers."""

import argparse
import json
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from moe_gemm.cli import info
from moe_gemm.cli.bench import report
from moe_gemm.cli.bench.build import build
from moe_gemm.cli.bench.data import STANDARD, UNTUNED, Workload
from moe_gemm.cli.bench.harness import Measurement
from moe_gemm.cli.bench.suites import TABLES, Selection

SUITES = list(dict.fromkeys(table.partition(".")[0] for table in TABLES))
WORKLOADS = {workload.name: workload for workload in STANDARD + UNTUNED}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _shape(text: str) -> Workload:
    sizes = [_positive(part) for part in text.split(",")]
    if len(sizes) != 5 or sizes[4] > sizes[3]:
        expected = "tokens,hidden,intermediate,experts,top_k with top_k <= experts"
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")
    return Workload(text, *sizes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def words(flag: str, help: str, **options: Any) -> None:
        parser.add_argument(flag, nargs="+", action="extend", default=[], help=help, **options)

    def switch(flag: str, help: str) -> None:
        parser.add_argument(flag, action="store_true", help=help)

    add = parser.add_argument
    names = f"all, {', '.join(SUITES)}, or tables: {', '.join(TABLES)}"
    add("suites", nargs="*", default=["gemm", "layer"], help=f"{names} (default: gemm layer)")
    words("--workloads", f"among {', '.join(WORKLOADS)}", choices=WORKLOADS, metavar="NAME")
    words("--shape", "tokens,hidden,intermediate,experts,top_k", type=_shape, metavar="T,H,I,G,K")
    words("--contenders", "run only these, such as: ours dense", metavar="NAME")
    words("--only", "keep cases with all these labels, such as: bf16 wgrad", metavar="LABEL")
    words("--skip", "contenders, labels or tables, such as: compiled fp16 startup", metavar="WORD")
    add("--repeats", type=_positive, default=12, help="timings of each contender (default: 12)")
    switch("--kernels", "also record each kernel's time")
    switch("--full", "sweep every interface, mode and dtype on every shape")
    switch("--tiny", "shrink every shape; the default without a GPU or --shape")
    add("--jobs", type=_positive, help="first build the kernels, in this many processes")
    switch("--build-only", "stop once the kernels are built")
    add("--out", type=Path, default=Path("bench-results"), help="default: bench-results")
    switch("--resume", "keep the rows already in --out, and run the rest")
    add("--redraw", type=Path, metavar="JSON", help="only rewrite the tables and charts of a run")


def _tables(args: argparse.Namespace) -> list[str]:
    chosen = []
    for word in args.suites:
        matches = [table for table in TABLES if word in ("all", table, table.partition(".")[0])]
        if not matches:
            raise SystemExit(f"suites: expected all, {', '.join(SUITES)} or a table, got {word!r}")
        chosen += [table for table in matches if not {table, *table.split(".")} & set(args.skip)]
    return list(dict.fromkeys(chosen))


def _selection(args: argparse.Namespace) -> Selection:
    device = info.default_device()
    selection = Selection(
        device,
        workloads=(*(WORKLOADS[name] for name in args.workloads), *args.shape),
        contenders=frozenset(args.contenders),
        only=frozenset(args.only),
        skip=frozenset(args.skip),
        tiny=args.tiny or (device.type == "cpu" and not args.shape),
        full=args.full,
    )
    known = {word for table in TABLES for word in (table, *table.split("."))}
    for cases in TABLES.values():
        for case in cases(selection):
            known.update(case.labels.values(), case.contenders)
    known.update(WORKLOADS, ["fp32", "forward", "graph"])
    if unknown := sorted({*args.contenders, *args.only, *args.skip} - known):
        raise SystemExit(f"expected the name of a contender, label or table, got {unknown[0]!r}")
    return selection


def _load(path: Path) -> dict[str, Any]:
    try:
        run = json.loads(path.read_text())
        return {"machine": run["machine"], "rows": run["rows"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"expected the results.json of a run at {path}: {error}") from error


def _save(run: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(run))
    draft.replace(path)


def _measure(args: argparse.Namespace, selection: Selection, table: str, run: Any) -> None:
    earlier = [row for row in run["rows"] if row["table"] == table]
    done = [row["labels"] for row in earlier]
    crashed = {name for row in earlier for name, r in row["results"].items() if "crashed" in r}
    for case in selection.cases(table):
        if case.labels in done or "reference" in crashed:
            continue
        case.contenders = {n: setup for n, setup in case.contenders.items() if n not in crashed}
        measurement, start = Measurement(case, args.repeats, args.kernels), time.perf_counter()
        row = {"table": table, "labels": case.labels, "shape": case.data.workload._asdict()}
        row |= {"flops": case.data.flops, "results": measurement.results}
        usable = measurement.run()
        run["rows"].append(row | {"seconds": round(time.perf_counter() - start, 2)})
        _save(run, args.out / "results.json")
        print(report.progress(row), flush=True)
        if not usable:
            print("The GPU faulted: a new process goes on without that contender.", flush=True)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume"])


def _publish(run: dict[str, Any], folder: Path) -> None:
    (folder / "results.md").write_text(report.tables(run))
    if summary := report.summary(run):
        print(f"\n{summary}\n", flush=True)
    if find_spec("matplotlib"):
        from moe_gemm.cli.bench.chart import draw

        draw(run, folder)
    else:
        print("Charts need matplotlib: install it, and use --redraw.")
    print(f"Results are in {folder}")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if our own contender failed anywhere. A missed target is not a failure."""
    if args.redraw:
        run = _load(args.redraw)
        _publish(run, args.redraw.parent)
        return 0
    tables, selection = _tables(args), _selection(args)
    if not any(case for table in tables for case in selection.cases(table)):
        raise SystemExit("no case that can run here matches these options")
    if args.build_only:
        return int(build(selection, tables, args.jobs or 1) > 0)
    if args.out.is_file():
        raise SystemExit(f"--out: expected a folder, got the file {args.out}")
    args.out.mkdir(parents=True, exist_ok=True)
    machine = f"{info.device_name(selection.device)}, torch {torch.__version__}"
    run = {"machine": machine + ", tiny shapes" * selection.tiny, "rows": []}
    print(run["machine"], flush=True)
    if args.resume and (args.out / "results.json").exists():
        earlier = _load(args.out / "results.json")
        if earlier["machine"] != run["machine"]:
            raise SystemExit(
                f"--resume: expected a run on {run['machine']}, got {earlier['machine']}"
            )
        run = earlier
    elif args.jobs:
        build(selection, tables, args.jobs)
    for table in tables:
        _measure(args, selection, table, run)
    _publish(run, args.out)
    names = "ours", "fp8", "int4", "reference"
    ours = [row["results"].get(name, {}) for row in run["rows"] for name in names]
    return int(any("failure" in result for result in ours))
