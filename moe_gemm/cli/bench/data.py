"""Workloads and their tensors. Each tensor is made on first use, on the device, in its dtype."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moe_gemm
from moe_gemm.quantized import quantize_rows

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Workload(NamedTuple):
    """An expert layer. `skew` is the deviation of each expert's bias on N(0,1) router logits."""

    name: str
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    skew: float = 0.3

    def tiny(self) -> "Workload":
        return self._replace(
            tokens=min(self.tokens, 24),
            hidden=128,
            intermediate=64,
            experts=min(self.experts, 4),
            top_k=min(self.top_k, 2),
        )


STANDARD = (
    Workload("mixtral-8x7b", 8192, 4096, 14336, 8, 2),
    Workload("deepseek-v3-ep8", 4096, 7168, 2048, 32, 8),
    Workload("gpt-oss-20b", 8192, 2880, 2880, 32, 4),
    Workload("olmoe-1b-7b", 16384, 2048, 1024, 64, 8),
    Workload("qwen3-30b-a3b", 16384, 2048, 768, 128, 8),
    Workload("fine-grained-7b", 24576, 1536, 256, 128, 8),
    Workload("qwen3-30b-tune", 2048, 2048, 768, 128, 8),
    Workload("small-research", 2048, 512, 512, 16, 2),
)
MIXTRAL, DEEPSEEK, GPT_OSS, OLMOE, QWEN, FINE_GRAINED, QWEN_TUNE, SMALL = STANDARD

# Shapes that no kernel was tuned to: public models' layers, then awkward ones.
UNTUNED = (
    Workload("qwen1.5-moe", 6000, 2048, 1408, 60, 4),
    Workload("deepseek-v2-lite", 4096, 2048, 1408, 64, 6),
    Workload("qwen3-235b-ep8", 3000, 4096, 1536, 16, 8),
    Workload("qwen3-next", 4096, 2048, 512, 512, 10),
    Workload("phi-3.5-moe", 2048, 4096, 6400, 16, 2),
    Workload("granite-3b", 8192, 1536, 512, 40, 8),
    Workload("granite-1b", 16384, 1024, 512, 32, 8),
    Workload("glm-4.5-air-ep4", 2048, 4096, 1408, 32, 8),
    Workload("llama4-scout-ep4", 4096, 5120, 8192, 4, 1),
    Workload("ernie-21b", 5000, 2560, 1536, 64, 6),
    Workload("jetmoe-8b", 4096, 2048, 5632, 8, 2),
    Workload("one-token", 1, 2560, 1536, 64, 6),
    Workload("seven-tokens", 7, 4096, 1408, 32, 8),
    Workload("hundred-tokens", 100, 1536, 512, 40, 8),
    Workload("two-experts", 250_000, 256, 256, 2, 1),
    Workload("long-and-narrow", 250_000, 512, 128, 8, 2),
    Workload("thousand-experts", 16384, 512, 256, 1024, 4),
    Workload("ragged-widths", 10_000, 1000, 1336, 12, 3),
    Workload("ragged-and-small", 777, 328, 200, 5, 2),
    Workload("odd-widths", 4099, 1023, 517, 7, 2),
    Workload("uniform", 12_345, 1280, 896, 64, 6, skew=0),
    Workload("skewed", 12_345, 1280, 896, 64, 6, skew=1.5),
    Workload("one-hot", 30_000, 1280, 896, 16, 1, skew=20),
)


@dataclass
class Routed:
    """Where a workload's tokens go."""

    workload: Workload
    dtype: torch.dtype
    device: torch.device

    def normal(self, seed: int, *shape: int, std: float = 1, dtype: Any = None) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty.normal_(std=std, generator=generator)

    def expert_weights(self, seed: int, n: int, k: int) -> Tensor:
        return self.normal(seed, self.workload.experts, n, k, std=k**-0.5)

    @property
    def rows(self) -> int:
        return self.workload.tokens * self.workload.top_k

    @cached_property
    def top(self) -> Any:
        w = self.workload
        logits = self.normal(0, w.tokens + 1, w.experts, dtype=torch.float32)
        return (logits[1:] + w.skew * logits[0]).topk(w.top_k)

    @cached_property
    def ids(self) -> Tensor:
        return self.top.indices

    @cached_property
    def sizes(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=self.workload.experts)

    @cached_property
    def counts(self) -> list[int]:
        return self.sizes.tolist()

    @cached_property
    def offsets(self) -> Tensor:
        return self.sizes.cumsum(0, dtype=torch.int32)

    def equal_groups(self, rows: Tensor) -> Tensor:
        """`[G, M/G, C]`, for the dense ceiling; fewer groups if there are not rows for all."""
        groups = min(self.workload.experts, len(rows))
        return rows[: len(rows) // groups * groups].unflatten(0, (groups, -1))


@dataclass
class Layer(Routed):
    """The inputs of a SwiGLU expert layer; `train` asks for the backward too."""

    train: bool = True

    @property
    def flops(self) -> int:
        w = self.workload
        return (18 if self.train else 6) * self.rows * w.hidden * w.intermediate

    @cached_property
    def x(self) -> Tensor:
        return self.normal(1, self.workload.tokens, self.workload.hidden)

    @cached_property
    def dy(self) -> Tensor:
        return self.normal(2, self.workload.tokens, self.workload.hidden)

    @cached_property
    def scores(self) -> Tensor:
        return self.top.values.softmax(-1).to(self.dtype)

    @cached_property
    def gate_up(self) -> Tensor:
        return self.expert_weights(3, 2 * self.workload.intermediate, self.workload.hidden)

    @cached_property
    def down(self) -> Tensor:
        return self.expert_weights(4, self.workload.hidden, self.workload.intermediate)


@dataclass
class Product(Routed):
    """The operands of one projection, with rows already sorted by expert."""

    projection: str = "up"

    def __post_init__(self) -> None:
        hidden, inner = self.workload.hidden, self.workload.intermediate
        self.n, self.k = (2 * inner, hidden) if self.projection == "up" else (hidden, inner)
        self.flops = 2 * self.rows * self.n * self.k

    @cached_property
    def x(self) -> Tensor:
        return self.normal(1, self.rows, self.k)

    @cached_property
    def dy(self) -> Tensor:
        return self.normal(2, self.rows, self.n)

    @cached_property
    def weight(self) -> Tensor:
        return self.expert_weights(3, self.n, self.k)

    @cached_property
    def x8(self) -> Any:
        return quantize_rows(self.x)

    @cached_property
    def weight8(self) -> Any:
        return moe_gemm.quantize(self.weight, "fp8")

    @cached_property
    def weight4(self) -> Any:
        return moe_gemm.quantize(self.weight, "int4", group_size=128)

    def padded_rows(self, starts: Tensor) -> Tensor:
        """Where each row lies once group g starts at row `starts[g]`."""
        shift = (starts - (self.offsets - self.sizes)).repeat_interleave(self.sizes)
        return shift + torch.arange(self.rows, device=self.device)


def spread(rows: Tensor, places: Tensor, total: int) -> Tensor:
    """`total` rows, with `rows` at `places` and zeros between."""
    out = rows.new_zeros(total, *rows.shape[1:])
    bits = torch.uint8 if rows.element_size() == 1 else rows.dtype  # FP8 has few indexing kernels
    out.view(bits)[places] = rows.view(bits)
    return out
