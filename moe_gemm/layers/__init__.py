"""Modules: parameters, initialisation and conversion."""

from moe_gemm.layers.experts import MoEExperts
from moe_gemm.layers.grouped_linear import GroupedLinear
from moe_gemm.layers.moe import MoE, MoEOutput, TopKRouter

__all__ = ["GroupedLinear", "MoE", "MoEExperts", "MoEOutput", "TopKRouter"]
