"""The public, differentiable functions: validation and autocast."""

from moe_gemm.functional.experts import grouped_mlp, moe_experts
from moe_gemm.functional.explanation import Explanation, explain
from moe_gemm.functional.lists import grouped_linear_list
from moe_gemm.functional.products import grouped_linear, grouped_linear_padded, linear

__all__ = [
    "Explanation",
    "explain",
    "grouped_linear",
    "grouped_linear_list",
    "grouped_linear_padded",
    "grouped_mlp",
    "linear",
    "moe_experts",
]
