"""Grouped GEMMs for training mixture-of-experts models."""

from moe_gemm import integrations, ops
from moe_gemm.distributed import parallelize_experts
from moe_gemm.functional import (
    Explanation,
    explain,
    grouped_linear,
    grouped_linear_list,
    grouped_linear_padded,
    grouped_mlp,
    linear,
    moe_experts,
)
from moe_gemm.kernels.activation import Activation
from moe_gemm.layers import GroupedLinear, MoE, MoEExperts, MoEOutput, TopKRouter
from moe_gemm.layers.convert import quantize_experts
from moe_gemm.layers.lora import add_lora, merge_lora
from moe_gemm.layers.lora_files import load_lora, save_lora
from moe_gemm.quantized import Fp8Rows, Fp8Weight, Int4Weight, QuantizedWeight, quantize
from moe_gemm.routing import Routing, route

__all__ = [
    "Activation",
    "Explanation",
    "Fp8Rows",
    "Fp8Weight",
    "GroupedLinear",
    "Int4Weight",
    "MoE",
    "MoEExperts",
    "MoEOutput",
    "QuantizedWeight",
    "Routing",
    "TopKRouter",
    "add_lora",
    "explain",
    "grouped_linear",
    "grouped_linear_list",
    "grouped_linear_padded",
    "grouped_mlp",
    "integrations",
    "linear",
    "load_lora",
    "merge_lora",
    "moe_experts",
    "ops",
    "parallelize_experts",
    "quantize",
    "quantize_experts",
    "route",
    "save_lora",
]
