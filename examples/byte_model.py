"""A byte-level transformer with mixture-of-experts blocks, and three ways to run its experts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_gemm import GroupedLinear, MoE, MoEExperts, route

BYTES = 256


@dataclass(frozen=True)
class ModelConfig:
    layers: int = 2
    hidden: int = 128
    heads: int = 4
    intermediate: int = 128
    num_experts: int = 8
    top_k: int = 2
    context: int = 128

    def __post_init__(self) -> None:
        if self.hidden % self.heads:
            raise ValueError(f"heads must divide hidden ({self.hidden}), got {self.heads}")


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


def copy_to_grouped_linear(weight: Tensor, precision: str | None = None) -> GroupedLinear:
    groups, out_features, in_features = weight.shape
    layer = GroupedLinear(groups, in_features, out_features, False, "meta", precision=precision)
    layer.load_state_dict({"weight": weight.detach().clone()}, assign=True)
    return layer


class LoopExperts(nn.Module):
    """The baseline, in plain PyTorch: sort the tokens by expert, then loop over nn.Linear."""

    def __init__(self, fused: MoEExperts) -> None:
        super().__init__()
        self.ups = copy_to_grouped_linear(fused.gate_up_proj).to_linears()
        self.downs = copy_to_grouped_linear(fused.down_proj).to_linears()

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, slots = top_k_index.flatten().sort(stable=True)
        tokens = slots // top_k_index.shape[1]
        groups = x[tokens].split(experts.bincount(minlength=len(self.ups)).tolist())
        layers = zip(groups, self.ups, self.downs, strict=True)
        y = torch.cat([down(swiglu(up(rows))) for rows, up, down in layers])
        weighted = y * top_k_weights.flatten()[slots, None]
        return weighted.new_zeros(x.shape).index_add_(0, tokens, weighted).to(y.dtype)


class GroupedExperts(nn.Module):
    """The same, with a GroupedLinear in place of each list."""

    def __init__(self, fused: MoEExperts) -> None:
        super().__init__()
        self.up = copy_to_grouped_linear(fused.gate_up_proj, fused.precision)
        self.down = copy_to_grouped_linear(fused.down_proj, fused.precision)

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = route(top_k_index, self.up.num_groups)
        h = self.up(routing.dispatch(x), routing.group_sizes)
        return routing.combine(self.down(swiglu(h), routing.group_sizes), top_k_weights)


# Each is made from the fused layer, so that one seed gives them all the same weights.
EXPERTS = {"moe": lambda fused: fused, "grouped": GroupedExperts, "loop": LoopExperts}


class Block(nn.Module):
    def __init__(self, config: ModelConfig, precision: str | None) -> None:
        super().__init__()
        self.heads = config.heads
        self.attention_norm = nn.RMSNorm(config.hidden)
        self.qkv = nn.Linear(config.hidden, 3 * config.hidden, bias=False)
        self.mix = nn.Linear(config.hidden, config.hidden, bias=False)
        self.moe_norm = nn.RMSNorm(config.hidden)
        self.moe = MoE(
            config.hidden,
            config.intermediate,
            config.num_experts,
            config.top_k,
            precision=precision,
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        y, balance_loss, counts = self.moe(self.moe_norm(x))
        return x + y, balance_loss, counts


class ByteModel(nn.Module):
    def __init__(self, config: ModelConfig, precision: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(BYTES, config.hidden)
        self.positions = nn.Embedding(config.context, config.hidden)
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=config.hidden**-0.5)
        self.blocks = nn.ModuleList(Block(config, precision) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden)
        self.head = nn.Linear(config.hidden, BYTES, bias=False)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predicts each byte of `[batch, length]` from those before it.

        Returns the loss in nats a byte, the balance loss, and the counts `[layers, experts]`.
        """
        inputs, targets = text[:, :-1], text[:, 1:]
        places = torch.arange(inputs.shape[1], device=text.device)
        x = self.embedding(inputs) + self.positions(places)
        balance_losses, counts = [], []
        for block in self.blocks:
            x, balance_loss, block_counts = block(x)
            balance_losses.append(balance_loss)
            counts.append(block_counts)
        loss = F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())
        return loss, torch.stack(balance_losses).mean(), torch.stack(counts)


def build_model(
    config: ModelConfig,
    experts: str = "moe",
    seed: int = 0,
    precision: str | None = None,
    device: torch.device | str = "cpu",
) -> ByteModel:
    torch.manual_seed(seed)
    with torch.device(device):
        model = ByteModel(config, precision)
    for block in model.blocks:
        block.moe.experts = EXPERTS[experts](block.moe.experts)
    return model
