"""A run's rows as text."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from moe_gemm.cli.bench.targets import SWEEP_PEERS, Row, judge, ratio, speed

WORST_SHOWN = 10
KERNELS_SHOWN = 24


def by_table(rows: list[Row]) -> dict[str, list[Row]]:
    tables = defaultdict(list)
    for row in rows:
        tables[row["table"]].append(row)
    return tables


def contenders(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["results"]))


def mean_speed(rows: list[Row], name: str, baseline: str) -> float:
    """The geometric mean of a contender's speed over the baseline's; NaN if it ever failed."""
    speeds = [value for row in rows if (value := speed(name, baseline)(row)) is not None]
    return geometric_mean(speeds) if speeds else math.nan


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _cell(result: dict[str, Any] | None, key: str = "us") -> str:
    if result is None:
        return "-"
    if "failure" in result:
        return "failed"
    return _number(result[key]) + "*" * ("note" in result) if key in result else "-"


def _title(row: Row) -> str:
    return " ".join(row["labels"].values())


def _remarks(row: Row) -> Iterator[str]:
    for name, result in row["results"].items():
        if failure := result.get("failure"):
            taken = f" ({_number(result['us'])} us)" if "us" in result else ""
            yield f"{name} failed{taken}: {failure}"


def progress(row: Row) -> str:
    """What is printed as soon as a case ends."""
    cells = "  ".join(f"{name} {_cell(result)}" for name, result in row["results"].items())
    return "\n    ".join([f"{row['table']} {_title(row)}, us:  {cells}", *_remarks(row)])


def _grid(title: str, lines: list[list[str]]) -> str:
    """A Markdown table whose columns also line up in a terminal."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    body = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    return "\n".join([f"## {title}", "", *body])


def _figures(title: str, rows: list[Row], key: str) -> Iterator[str]:
    names = contenders(rows)
    if any(key in result for row in rows for result in row["results"].values()):
        lines = [
            [*row["labels"].values(), *(_cell(row["results"].get(name), key) for name in names)]
            for row in rows
        ]
        yield _grid(title, [[*rows[0]["labels"], *names], *lines])


def _with_rates(row: Row) -> Row:
    timed = {name: result for name, result in row["results"].items() if "us" in result}
    rates = {name: {**r, "tflops": row["flops"] / r["us"] / 1e6} for name, r in timed.items()}
    return {**row, "results": row["results"] | rates}


def _shares(table: str, rows: list[Row]) -> str:
    """Each workload's geometric mean."""
    names, groups = contenders(rows), defaultdict(list)
    for row in rows:
        groups[f"{row['labels']['workload']} {row['labels'].get('dtype', '')}"].append(row)
    lines = [
        [title, *(f"{mean_speed(group, name, 'dense'):.3f}".replace("nan", "-") for name in names)]
        for title, group in groups.items()
    ]
    return _grid(f"{table}, share of dense speed", [["workload", *names], *lines])


def _worst(rows: list[Row]) -> str:
    ranked = [(value, row) for row in rows if (value := ratio("ours", *SWEEP_PEERS)(row))]
    ranked.sort(key=lambda pair: -math.inf if math.isnan(pair[0]) else -pair[0])
    lines = [[_title(row), f"{value:.2f}"] for value, row in ranked[:WORST_SHOWN]]
    return _grid("sweep.shapes, worst first", [["case", "our time / best peer's"], *lines])


def _kernels(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        for name, result in row["results"].items():
            if kernels := result.get("kernels"):
                lines = [[kernel[:60], _number(us)] for kernel, us in kernels]
                lines = lines if len(lines) <= KERNELS_SHOWN else []
                total = [f"all {len(kernels)}", _number(sum(us for _, us in kernels))]
                title = f"{row['table']} {_title(row)}, kernels of {name}"
                yield _grid(title, [["kernel", "us"], *lines, total])


def tables(run: dict[str, Any]) -> str:
    """Every figure of a run, as Markdown."""
    parts = [f"# {run['machine']}"]
    for table, rows in by_table(run["rows"]).items():
        parts += _figures(f"{table}, microseconds", rows, "us")
        if table in ("gemm.products", "fp8.grouped", "int4.grouped"):
            parts += _figures(f"{table}, TFLOP/s", [_with_rates(row) for row in rows], "tflops")
        if table not in ("sweep.shapes", "sweep.formats"):
            parts += _figures(f"{table}, MiB saved for backward", rows, "saved_mib")
            parts += _figures(f"{table}, peak MiB", rows, "peak_mib")
        if table in ("gemm.products", "layer.step") and "dense" in contenders(rows):
            parts.append(_shares(table, rows))
        parts += _kernels(rows)
        parts += [f"{_title(row)}: {remark}" for row in rows for remark in _remarks(row)]
        parts += {
            f"\\* {r['note']}" for row in rows for r in row["results"].values() if "note" in r
        }
    return "\n\n".join([*parts, summary(run)]) + "\n"


def summary(run: dict[str, Any]) -> str:
    """The verdicts, after the sweep's worst cases."""
    sweep = by_table(run["rows"]).get("sweep.shapes")
    parts = [_worst(sweep)] if sweep else []
    lines = [
        [
            v.text,
            f"{v.value:.4g}",
            f"{v.sense} {v.bound}",
            str(v.cases),
            "met" if v.met else "missed",
        ]
        for v in judge(run["rows"])
    ]
    if lines:
        header = ["target", "measured", "goal", "cases", "verdict"]
        parts.append(_grid("Targets, set for an H100 at full size", [header, *lines]))
    return "\n\n".join(parts)
