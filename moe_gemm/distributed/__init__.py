"""Expert parallelism on torch.distributed.

`torch.distributed.tensor` is slow to import and absent from some builds of torch, so the functions
here import it when they are called.
"""

from moe_gemm.distributed.clip import clip_grad_norm_
from moe_gemm.distributed.parallelize import parallelize_experts

__all__ = ["clip_grad_norm_", "parallelize_experts"]
