"""The `torch.ops.moe_gemm` operators: allocate results, state problems and hand them to dispatch.

They check no arguments and have no derivatives; the layers above add both.
"""
