"""One bar chart for each table that compares contenders."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from moe_gemm.cli.bench.report import by_table, contenders, mean_speed
from moe_gemm.cli.bench.targets import Row

TITLES = {
    "gemm.products": "Grouped GEMM: fprop, dgrad and wgrad",
    "layer.step": "Expert layer: forward and backward",
}
NAMES = {
    "ours": "moe_gemm",
    "triton": "moe_gemm on Triton",
    "loop": "loop over experts",
    "grouped_mm": "F.grouped_mm",
    "compiled": "transformers, compiled",
    "fbgemm": "FBGEMM",
    "sonicmoe": "SonicMoE",
    "deepgemm": "DeepGEMM",
    "humming": "Humming",
    "dense": "dense cuBLAS",
}
OURS = {"ours": "#0b5cad", "triton": "#7db4e6"}
PEERS = ["#e08a1e", "#5fa37a", "#8c8c8c", "#c9c9c9", "#b07aa1"]


def draw(run: dict[str, Any], folder: Path) -> None:
    for table, rows in by_table(run["rows"]).items():
        if len(contenders(rows)) > 1:
            figure = _chart(TITLES.get(table, table), run["machine"], rows)
            figure.savefig(folder / f"{table}.png", dpi=140)


def _chart(title: str, machine: str, rows: list[Row]) -> Figure:
    names = contenders(rows)
    baseline = "dense" if all("dense" in row["results"] for row in rows) else names[0]
    rows = [row for row in rows if row["labels"].get("dtype") != "fp16"] or rows
    groups = defaultdict(list)
    for row in rows:
        labels = row["labels"]
        parts = [labels[key] for key in ("workload", "tokens", "form") if key in labels]
        groups["\n".join(parts)].append(row)

    speeds = {n: [mean_speed(group, n, baseline) for group in groups.values()] for n in names}
    shown = [n for n in names if n != "dense" and not all(map(math.isnan, speeds[n]))]
    shown.sort(key=lambda n: (n not in OURS, n != "ours", -sum(s for s in speeds[n] if s > 0)))

    figure = Figure(figsize=(max(8, 1.35 * len(groups)), 4.2), layout="constrained")
    axes, width, peers = figure.subplots(), 0.84 / max(len(shown), 1), iter(PEERS)
    for index, name in enumerate(shown):
        places = [group + (index + 0.5) * width - 0.42 for group in range(len(groups))]
        color = OURS.get(name) or next(peers, None)
        bars = axes.bar(places, speeds[name], width, color=color, label=NAMES.get(name, name))
        if name == "ours" != baseline:
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(bars, fmt="%.2f", color=color, weight="bold", padding=2, bbox=backing)
    axes.axhline(1, color="#444444", linewidth=0.8, linestyle="--", zorder=0.9)
    axes.set_xticks(range(len(groups)), list(groups), fontsize=9)
    axes.set_ylabel(f"speed / {NAMES.get(baseline, baseline)} (higher is better)")
    axes.set_title(title, loc="left", weight="bold")
    axes.set_title(machine, loc="right", fontsize=8, color="#666666")
    axes.margins(x=0.01, y=0.1)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if shown:
        figure.legend(loc="outside lower center", ncols=len(shown), frameon=False)
    return figure
