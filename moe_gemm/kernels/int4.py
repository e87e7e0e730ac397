"""The two orders of INT4 nibbles (see `contract.Int4`), in plain PyTorch.

Every function takes any leading dimensions. Packed data is uint8 `[..., N, ceil(K/2)]` in both
orders, and each run of 16 rows occupies the same bytes in both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZES = (32, 64, 128, 256)
BLOCK = 16  # the shuffled order is made of BLOCK x BLOCK tiles


def can_shuffle(n: int, k: int) -> bool:
    return n % BLOCK == 0 and k % BLOCK == 0


def pack(q: Tensor) -> Tensor:
    """Packs int8 `[..., K]` in [-8, 7] in the plain order. An odd K gets a zero nibble."""
    nibbles = F.pad(q.view(torch.uint8) & 15, (0, q.shape[-1] % 2))
    return (nibbles[..., ::2] | (nibbles[..., 1::2] << 4)).contiguous()


def unpack(data: Tensor, in_features: int, shuffled: bool) -> Tensor:
    """Returns q, int8 `[..., N, in_features]`."""
    nibbles = _split(unshuffle(data) if shuffled else data).flatten(-2)[..., :in_features]
    return (nibbles ^ 8).to(torch.int8) - 8


def shuffle(data: Tensor) -> Tensor:
    """Plain order to shuffled order, in a new tensor."""
    count, n_blocks, k_blocks = _tiles(data)
    # [tile row, n // 8, n % 8, tile column, k // 8, k % 8]
    nibbles = _split(data).reshape(count * n_blocks, 2, 8, k_blocks, 2, 8)
    return _join(nibbles.permute(0, 3, 2, 5, 4, 1)).reshape(data.shape)


def unshuffle(data: Tensor) -> Tensor:
    """Shuffled order to plain order, in a new tensor."""
    count, n_blocks, k_blocks = _tiles(data)
    # [tile row, tile column, n % 8, k % 8 // 2, k % 2, k // 8, n // 8]
    nibbles = _split(data).reshape(count * n_blocks, k_blocks, 8, 4, 2, 2, 2)
    return _join(nibbles.permute(0, 6, 2, 1, 5, 3, 4)).reshape(data.shape)


def dequantize(
    data: Tensor,
    scale: Tensor,
    zero: Tensor,
    group_size: int,
    in_features: int,
    shuffled: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Returns `q * scale + zero`, `[..., N, in_features]`, computed in fp32 or wider."""
    wide = torch.promote_types(dtype, torch.float32)
    q = F.pad(unpack(data, in_features, shuffled), (0, -in_features % group_size))
    groups = q.unflatten(-1, (scale.shape[-2], group_size)).to(wide)
    groups.mul_(scale.mT.unsqueeze(-1).to(wide)).add_(zero.mT.unsqueeze(-1).to(wide))
    return groups.flatten(-2)[..., :in_features].to(dtype).contiguous()


def _tiles(data: Tensor) -> tuple[int, int, int]:
    """The number of matrices, and of tiles along N and K in each."""
    n, k = data.shape[-2], 2 * data.shape[-1]
    if not can_shuffle(n, k):
        raise ValueError(f"the shuffled order needs N and K divisible by 16, got N={n}, K={k}")
    return data.shape[:-2].numel(), n // BLOCK, k // BLOCK


def _split(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), dim=-1)


def _join(nibbles: Tensor) -> Tensor:
    """Joins pairs of nibbles, switching them between two's complement and `q + 8`."""
    return ((nibbles[..., 0] | (nibbles[..., 1] << 4)) ^ 0x88).contiguous()
