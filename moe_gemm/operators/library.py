"""Turns annotated functions into torch.library operators."""

import inspect
from collections.abc import Callable, Sequence
from itertools import chain, compress, islice
from typing import Any, NamedTuple, cast, get_args, get_origin

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_gemm.kernels.activation import Activation, Function
from moe_gemm.operators.replay import by_value, is_intercepted, replayed


class Weight(NamedTuple):
    """`[G,N,K]` in any format: FP8 has a scale, and INT4 a scale, a zero and a packing.

    In FP8 training, the backward's wider weight has the scale that the forward found for it.
    """

    data: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    packing: Sequence[int] = ()  # group size, whether shuffled, K

    @property
    def in_features(self) -> int:
        return self.packing[2] if self.packing else self.data.shape[-1]


class Order(NamedTuple):
    """Which rows each expert gets. Rows that come sorted have only `sizes`."""

    sizes: Tensor
    token: Tensor | None = None  # [M]
    row: Tensor | None = None  # [T,k]
    weights: Tensor | None = None  # [T,k]
    row_weights: Tensor | None = None  # [M]; only the backward reads it
    ids: Tensor | None = None  # [T,k]; only the backward of a down bias reads it


class Options(NamedTuple):
    """What the products of one call, and of its backward, have in common."""

    dtype: torch.dtype  # of the results
    num_sms: int | None = None
    backend: str | None = None
    fp8: bool = False  # quantize high-precision weights for each product
    fast_accum: bool = False
    padded: bool = False  # the rows are G equal slabs
    check_sizes: bool = True  # checking on the device can cost a launch, so only one product does


def already_checked(options: Options) -> Options:
    """The options of the products that follow the first."""
    return Options(*options[:-1], False) if options.check_sizes else options  # type: ignore[call-arg]


_LIBRARY = torch.library.Library("moe_gemm", "DEF")
_RECORDS = (Weight, Order, Options, Activation)  # a schema lists their fields one by one
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    list[Tensor]: "Tensor[]",
    int: "SymInt",
    int | None: "int?",
    Sequence[int]: "SymInt[]",
    bool: "bool",
    Sequence[bool]: "bool[]",
    float: "float",
    str | None: "str?",
    Function: "str",
    torch.dtype: "ScalarType",
    torch.device: "Device",
    None: "()",
}
_PLAIN = frozenset(
    {
        Tensor,
        torch.nn.Parameter,
        type(None),
        int,
        bool,
        str,
        tuple,
        torch.device,
        Options,
        Activation,
    }
)
_CONTAINERS = frozenset({Weight, Order, list})


def is_eager(*args: Any) -> bool:
    """Whether a call on these arguments, which start with tensors, may skip the dispatcher."""
    if is_intercepted():
        return False
    for arg in args:
        kind = type(arg)
        if kind not in _PLAIN and not (kind in _CONTAINERS and _PLAIN.issuperset(map(type, arg))):
            return False
    first = args[0]
    return not (first[0] if type(first) is list else first).is_meta


def operator[Implementation: Callable[..., Any]](
    fake: Callable[..., Any], flops: Callable[..., int] | None = None
) -> Callable[[Implementation], Implementation]:
    """Registers the function as an operator, and returns what to call, with positional arguments.

    `fake` and `flops` take the function's arguments. An argument named `out` is mutated. In plain
    eager mode the call skips the dispatcher, which would cost as much as a kernel launch.
    """

    def register(implementation: Implementation) -> Implementation:
        name, signature = implementation.__name__, inspect.signature(implementation)
        kinds = [parameter.annotation for parameter in signature.parameters.values()]

        def on_flat(function: Callable[..., Any]) -> Callable[..., Any]:
            def unflatten(*flat: Any, out_val: Any = None) -> Any:  # the FLOP counter adds out_val
                rest = iter(flat)
                return function(*[_take(kind, rest) for kind in kinds])

            return unflatten

        # Without the tag, Inductor may change an input's strides, and with them a gradient's.
        _LIBRARY.define(name + _schema(signature), tags=(torch.Tag.needs_exact_strides,))
        kernel = _replaying(on_flat(implementation), kinds)
        _LIBRARY.impl(name, torch.no_grad()(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"moe_gemm::{name}", on_flat(fake), lib=_LIBRARY)
        packet = getattr(torch.ops.moe_gemm, name)
        if flops is not None:
            register_flop_formula(packet, get_raw=True)(on_flat(flops))
        overload = packet.default
        is_record = tuple(kind in _RECORDS for kind in kinds)

        def call(*args: Any) -> Any:
            if is_eager(*args):
                return implementation(*args)
            flat: list[Any] = []
            for arg, record in zip(args, is_record, strict=True):
                flat.extend(arg if record else (arg,))
            return overload(*flat)

        call.__doc__ = implementation.__doc__
        return cast(Implementation, call)

    return register


@by_value
class _Constants(tuple[Any, ...]):
    """An operator's arguments, less its tensors."""


def _replaying(function: Callable[..., Any], kinds: list[Any]) -> Callable[..., Any]:
    """Replays the calls that come through the dispatcher, as those of a compiled graph do."""
    fields = [kind.__annotations__.values() if kind in _RECORDS else [kind] for kind in kinds]
    is_tensor = [_SCHEMA_TYPES[kind].startswith("Tensor") for kind in chain(*fields)]
    is_constant = [not flag for flag in is_tensor]

    @replayed
    def merged(constants: _Constants, *tensors: Any) -> Any:
        sources = iter(constants), iter(tensors)
        return function(*[next(sources[flag]) for flag in is_tensor])

    def call(*flat: Any) -> Any:
        constants = [tuple(c) if type(c) is list else c for c in compress(flat, is_constant)]
        return merged(_Constants(constants), *compress(flat, is_tensor))

    return call


def _take(kind: Any, flat: Any) -> Any:
    return kind(*islice(flat, len(kind._fields))) if kind in _RECORDS else next(flat)


def _schema(signature: inspect.Signature) -> str:
    arguments = []
    for name, parameter in signature.parameters.items():
        if parameter.annotation in _RECORDS:
            fields = parameter.annotation.__annotations__.items()
            arguments += [f"{_SCHEMA_TYPES[kind]} {name}_{field}" for field, kind in fields]
        else:
            kind = "Tensor(a!)" if name == "out" else _SCHEMA_TYPES[parameter.annotation]
            arguments.append(f"{kind} {name}")
    result = signature.return_annotation
    if get_origin(result) is tuple:
        returns = f"({', '.join(_SCHEMA_TYPES[kind] for kind in get_args(result))})"
    else:
        returns = _SCHEMA_TYPES[result]
    return f"({', '.join(arguments)}) -> {returns}"
