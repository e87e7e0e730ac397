"""The compile-time choices that make one kernel. csrc/cutlass/policy.cuh gives their meaning."""

from typing import Literal, NamedTuple

import torch

Operand = Literal["none", "a", "b"]

ELEMENTS = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float32: "fp32",
}


class Work(NamedTuple):
    """What a kernel computes."""

    product: Literal["gemm", "wgrad"]
    input: torch.dtype
    output: torch.dtype
    transposed_a: bool = False
    gathered: Operand = "none"
    mma: Literal["direct", "promoted", "int4"] = "direct"
    epilogue: Literal["store", "fp32", "activate", "activate_backward"] = "store"
    function: str = "silu"
    gate: Literal["none", "halves", "interleaved"] = "none"
    clamped: bool = False  # alpha, limit and up_offset are read at run time
    quant_group: int = 128
    scale: torch.dtype = torch.bfloat16


class Tile(NamedTuple):
    """How it divides the work."""

    rows: int
    columns: int
    pingpong: bool = False
    shared: Operand = "none"  # the operand that a pair of thread blocks has in common
    split: int = 1  # thread blocks that share one tile's reduction
    slices: int = 1  # in a pipeline step
    width_step: int = 16  # of the mainloops that a gemm picks from
    box: int = 64  # columns that one TMA load brings; those past a tile's width are skipped
    multipliers: int = 2  # warpgroups, beside the one that loads

    @property
    def cluster(self) -> int:
        return self.split if self.shared == "none" else 2

    @property
    def threads(self) -> int:
        return 128 * (1 + self.multipliers)

    def __str__(self) -> str:
        words = [f"{self.rows}x{self.columns}", "ping-pong" if self.pingpong else "cooperative"]
        if self.shared != "none":
            words.append(f"{self.shared.upper()} multicast")
        if self.multipliers != 2:
            words.append(f"{self.multipliers} warpgroups")
        if self.split > 1:
            words.append(f"reduction split in {self.split}")
        return ", ".join(words)


def kernel_name(work: Work, tile: Tile) -> str:
    """The name that profilers show."""
    words = [work.product, "int4" if work.mma == "int4" else ELEMENTS[work.input]]
    words += ["transposed"] * (work.transposed_a and work.product == "gemm")
    words += [f"gather_{work.gathered}"] * (work.gathered != "none")
    return "_".join(["moe", *words, work.epilogue, f"{tile.rows}x{tile.columns}"])


def header(work: Work, tile: Tile) -> str:
    """variant.h. Every value in it comes from a closed set."""
    constants = {
        "Product": f"Product::{work.product}",
        "Mma": f"Mma::{work.mma}",
        "Epilogue": f"Epilogue::{work.epilogue}",
        "Function": f"Function::{work.function}",
        "Gate": f"Gate::{work.gate}",
        "Gathered": f"Operand::{work.gathered}",
        "Shared": f"Operand::{tile.shared}",
        "TransposedA": work.transposed_a,
        "Clamped": work.clamped,
        "QuantGroup": work.quant_group,
        "Rows": tile.rows,
        "Columns": tile.columns,
        "Pingpong": tile.pingpong,
        "Split": tile.split,
        "Slices": tile.slices,
        "WidthStep": tile.columns if work.product == "wgrad" else tile.width_step,
        "Box": tile.box,
        "Multipliers": tile.multipliers,
    }
    types = {"In": work.input, "Out": work.output, "Scale": work.scale}
    cluster = f"__cluster_dims__({tile.cluster}, 1, 1)" if tile.cluster > 1 else ""
    lines = [f"#define KERNEL_NAME {kernel_name(work, tile)}", f"#define CLUSTER {cluster}"]
    lines += [f"using {name} = {ELEMENTS[dtype]};" for name, dtype in types.items()]
    for name, value in constants.items():
        text = str(value).lower() if isinstance(value, bool) else value
        lines.append(f"constexpr auto k{name} = {text};")
    return "\n".join(lines) + "\n"
