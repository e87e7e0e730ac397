"""The list form of the grouped product."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn import Parameter

from moe_gemm.arguments import (
    AnyWeight,
    Precision,
    as_bias,
    as_input,
    as_options,
    as_sizes,
    as_weight,
    check_device,
    check_group_count,
    check_limit,
    check_rows,
    one_group,
)
from moe_gemm.autograd.lists import gemm_list
from moe_gemm.autograd.products import gemm
from moe_gemm.operators.library import Options, Weight
from moe_gemm.quantized import Fp8Rows

Inputs = Sequence[Tensor | Fp8Rows]
Biases = Sequence[Tensor | None] | None

_MAX_OPEN_BATCHES = 64  # searched for each group, which keeps batching linear in their number


class _Member(NamedTuple):
    x: Tensor
    x_scale: Tensor | None
    weight: Weight  # [N,K]
    bias: Tensor | None


@overload
def grouped_linear_list(
    xs: Inputs, weights: Sequence[AnyWeight], *, cat: Literal[True], **options: Any
) -> Tensor: ...
@overload
def grouped_linear_list(
    xs: Inputs, weights: Sequence[AnyWeight], *, cat: Literal[False] = False, **options: Any
) -> list[Tensor]: ...
def grouped_linear_list(  # type: ignore[misc]
    xs: Inputs,
    weights: Sequence[AnyWeight],
    *,
    cat: bool = False,
    biases: Biases = None,
    precision: Precision = None,
    fast_accum: bool = False,
    num_sms: int | None = None,
    backend: str | None = None,
) -> Tensor | list[Tensor]:
    """Each `xs[g] @ weights[g].T + biases[g]`, as a list, or with `cat` as one `[M,N]` tensor.

    M, N and K may differ by group. Groups that share N and K run in one launch, read in place.
    """
    count = _check_lengths(xs, weights, biases)
    alike = count > 1 and biases is None and precision is None and _are_alike(xs, weights)
    members, dtype = _as_members(islice(xs, 1) if alike else xs, weights, biases)
    options = as_options(dtype, num_sms, backend, precision, fast_accum)
    if alike:  # the usual list, whose members need no time of their own
        inputs, matrices = list[Any](xs), list[Any](weights)
        rows = [x.shape[0] for x in inputs]
        check_limit("xs", sum(rows), "rows in all")
        y = gemm_list(inputs, matrices, options)
        return y if cat else _split(y, rows)
    widths = [member.weight.data.shape[0] for member in members]
    if cat and any(width != widths[0] for width in widths):
        raise ValueError(f"weights must all have the same N with cat=True, got {widths}")
    results: dict[int, Tensor] = {}
    for batch in _batches(members):
        y = _stacked_product([members[g] for g in batch], options)
        if cat and len(batch) == len(members):
            return y
        parts = _split(y, [members[g].x.shape[0] for g in batch])
        for g, part in zip(batch, parts, strict=True):
            results[g] = part
    ys = [results[g] for g in range(len(members))]
    return torch.cat(ys) if cat else ys


def _split(y: Tensor, rows: list[int]) -> list[Tensor]:
    """Unlike those of `split`, these parts can be changed in place under autograd."""
    return list(torch.unsafe_split_with_sizes(y, rows))


def _check_lengths(xs: Inputs, weights: Sequence[AnyWeight], biases: Biases) -> int:
    count = _length("xs", xs)
    check_group_count("xs", count)
    for name, values in (("weights", weights), ("biases", xs if biases is None else biases)):
        if _length(name, values) != count:
            raise ValueError(f"{name} must have {count} entries, as xs has, got {len(values)}")
    return count


def _as_members(
    xs: Iterable[Any], weights: Sequence[AnyWeight], biases: Biases
) -> tuple[list[_Member], torch.dtype]:
    inputs = [as_input(f"xs[{g}]", x) for g, x in enumerate(xs)]
    members, device, dtype = [], inputs[0][0].device, inputs[0][2]
    for g, (x, x_scale, own_dtype) in enumerate(inputs):
        x_name, weight_name = f"xs[{g}]", f"weights[{g}]"
        if own_dtype != dtype:
            raise TypeError(f"{x_name} must have the dtype of xs[0], {dtype}, got {own_dtype}")
        check_device(x_name, x, device)
        weight = as_weight(weight_name, weights[g], x, dtype, ndim=2)
        check_rows(x_name, x, weight.in_features, weight_name)
        bias = as_bias(f"biases[{g}]", None if biases is None else biases[g], weight, dtype)
        members.append(_Member(x, x_scale, weight, bias))
    check_limit("xs", sum([member.x.shape[0] for member in members]), "rows in all")
    return members, dtype


def _are_alike(xs: Sequence[Any], weights: Sequence[Any]) -> bool:
    """Whether the first group's checks stand for all, and nothing has to be converted."""
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        return False
    if not {Tensor, Parameter}.issuperset(map(type, (*xs, *weights))):
        return False
    kinds = {(x.dtype, x.device, x.shape[1:], x.is_neg()) for x in xs}
    return len(kinds) == len({(w.dtype, w.device, w.shape, w.is_neg()) for w in weights}) == 1


def _length(name: str, values: Any) -> int:
    if not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a sequence, got {type(values).__name__}")
    return len(values)


def _batches(members: list[_Member]) -> list[list[int]]:
    """The groups that one launch can serve. INT4 weights each get their own."""
    kinds: list[Any] = []  # not a dict: symbolic sizes have no hash
    batches: list[list[int]] = []
    for g, (x, _, weight, bias) in enumerate(members):
        alone = g if weight.packing else -1
        kind = alone, *weight.data.shape, x.dtype, weight.data.dtype, bias is None
        for back in range(1, 1 + min(len(kinds), _MAX_OPEN_BATCHES)):
            if kinds[-back] == kind:
                batches[-back].append(g)
                break
        else:
            kinds.append(kind)
            batches.append([g])
    return batches


def _stacked_product(members: list[_Member], options: Options) -> Tensor:
    x, x_scale, weight, bias = members[0]
    if len(members) == 1:
        bias = None if bias is None else bias.unsqueeze(0)
        return gemm(x, x_scale, one_group(weight), None, bias, False, options)
    xs, weights = [m.x for m in members], [m.weight.data for m in members]
    bias = _join(torch.stack, [m.bias for m in members])
    if options.fp8 and weight.scale is None:  # quantizing copies both operands anyway
        x = torch.cat(xs)
        sizes = as_sizes("xs", [part.shape[0] for part in xs], len(xs), x)
        return gemm(x, None, Weight(torch.stack(weights)), sizes, bias, False, options)
    x_scale = _join(torch.cat, [m.x_scale for m in members])
    scale = _join(torch.stack, [m.weight.scale for m in members])
    return gemm_list(xs, weights, options, bias, x_scale, scale)


def _join(join: Callable[[Any], Tensor], parts: list[Tensor | None]) -> Tensor | None:
    return None if parts[0] is None else join(parts)
