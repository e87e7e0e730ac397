"""A quantized weight as part of a module, and its checkpoint format."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_gemm.kernels.contract import FP8_DTYPES
from moe_gemm.layers.mirror import Mirror
from moe_gemm.quantized import Fp8Weight, Int4Weight, QuantizedWeight, is_finite

FORMAT_VERSION = 1  # every later release must go on reading each earlier version
_HEADER = ("version", "bits", "group_size", "in_features")
_META = torch.device("meta")  # where the storage of a fake tensor is, too


class PackedWeight(nn.Module):
    """Stands in for a `[G,N,K]` parameter. Moving the module moves it; casting leaves it intact.

    Its state is `format` (int64: version, bits, group size, K), `data`, `scale` and, for INT4,
    `zero`. INT4 data is saved in the plain order, whatever order it has in memory.
    """

    format: Tensor
    data: Tensor  # bytes, since not every collective can broadcast an FP8 buffer
    scale: Tensor
    zero: Tensor

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.shape, self.dtype = weight.shape, weight.dtype
        self.bits = 4 if isinstance(weight, Int4Weight) else 8
        self.group_size = weight.group_size if isinstance(weight, Int4Weight) else 0
        self._mirror = Mirror()
        self._hold(weight)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def header(self) -> list[int]:
        return [FORMAT_VERSION, self.bits, self.group_size, self.shape[-1]]

    def quantized(self) -> QuantizedWeight:
        """The weight as the functions take it. It shares this module's memory."""
        if self.format.numel() != 1:
            raise RuntimeError(
                "quantized experts must be loaded by load_state_dict, but their buffers were "
                "replaced by a state dict's tensors, which are stored in another form"
            )
        if self.bits == 8:
            return Fp8Weight(self.data.view(self.data_dtype), self.scale, self.dtype)
        layout = self.group_size, self.shape[-1], self.shuffled
        weight = Int4Weight(self.data, self.scale, self.zero, *layout, self.dtype)
        return self._mirror.synced(weight) if self._mirror.lent else weight

    def extra_repr(self) -> str:
        kind = "fp8" if self.bits == 8 else f"int4, group_size={self.group_size}"
        return f"{list(self.shape)}, {kind}"

    def read(self, state: Mapping[str, Any], prefix: str) -> QuantizedWeight | None:
        """Returns the weight that a state dict holds for this module, or None if it has none.

        Raises ValueError, naming the key, if it does not fit.
        """
        if prefix[:-1] in state:
            raise ValueError(
                f"{prefix[:-1]} must be quantized, as the module is, but the checkpoint holds one "
                "tensor: load it first and call quantize_experts afterwards"
            )
        # torch's set_model_state_dict fills a checkpoint's gaps with the module's own buffers.
        if all(state.get(prefix + name, own) is own for name, own in self._buffers.items()):
            return None
        self._check_header(f"{prefix}format", _entry(state, f"{prefix}format"))
        tensors = {name: _entry(state, prefix + name) for name in _tensors(self.quantized())}
        for name, tensor in tensors.items():
            _check_shape(prefix + name, tensor, getattr(self, name))
        data = tensors.pop("data")
        scales = [tensor.to(data.device) for tensor in tensors.values()]
        try:
            weight: QuantizedWeight = (
                Fp8Weight(data, scales[0], self.dtype)
                if self.bits == 8
                else Int4Weight(
                    data, scales[0], scales[1], self.group_size, self.shape[-1], False, self.dtype
                )
            )
        except TypeError as error:
            raise ValueError(f"{prefix}{error}") from None
        if not data.is_meta and (not is_finite(weight) or _holds_fp8_nan(data)):
            raise ValueError(f"{prefix[:-1]} must be finite, but holds NaN or Inf")
        return weight

    def _check_header(self, key: str, header: Tensor) -> None:
        found = header.flatten().tolist()
        if found[:1] != [FORMAT_VERSION]:
            raise ValueError(
                f"{key} must begin with format version {FORMAT_VERSION}, got {found[:4]}: "
                "a later version needs a later release of moe_gemm"
            )
        if len(found) != len(_HEADER):
            raise ValueError(f"{key} must have {len(_HEADER)} entries, got {len(found)}")
        for name, got, expected in zip(_HEADER, found, self.header, strict=True):
            if got != expected:
                raise ValueError(f"{key} must have {name}={expected}, as the module, got {got}")

    def _hold(self, weight: QuantizedWeight) -> None:
        self.data_dtype = weight.data.dtype
        self.shuffled = isinstance(weight, Int4Weight) and weight.shuffled
        # Loaders that broadcast a checkpoint drop keys that name no buffer. This one is unlike a
        # header, so that neither the buffers nor a state dict can be taken for the other.
        self.register_buffer("format", weight.data.new_zeros(1, dtype=torch.int64))
        for name, tensor in _tensors(weight).items():
            self.register_buffer(name, tensor.view(torch.uint8) if name == "data" else tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        self.dtype = fn(self.data.new_empty(0, dtype=self.dtype)).dtype
        self._mirror.sync(thorough=True)
        data = self.data
        super()._apply(without_cast, recurse)
        if self.data is not data:
            self._mirror.release()
        return self

    def _state_in_memory(self) -> dict[str, Any]:
        self._mirror.sync(thorough=True)
        return {name: value for name, value in super().__getstate__().items() if name != "_mirror"}

    def __getstate__(self) -> dict[str, Any]:
        state, weight = self._state_in_memory(), self.quantized()
        if isinstance(weight, Int4Weight):
            state.update(_buffers=self._buffers | {"data": weight.plain().data}, shuffled=False)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # No shuffling here: torch.load's legacy format fills the tensors only afterwards.
        super().__setstate__(state | {"_mirror": Mirror()})
        self.format = self.format.new_zeros(1)  # 0.1.0 pickled four zeros

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self._state_in_memory(), memo))
        return clone

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        tensors = _tensors(self.quantized())
        if self.shuffled and self.data.numel() and self.data.untyped_storage().device != _META:
            tensors["data"] = self._mirror.lend(self.data)
        destination[f"{prefix}format"] = torch.tensor(self.header, device="cpu")
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + name for name in self._buffers]
        unexpected_keys.extend(k for k in state_dict if k.startswith(prefix) and k not in keys)
        try:
            weight = self.read(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(str(error))
            return
        if weight is None:
            missing_keys.extend(keys)
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        if self.data.is_meta and not assign:
            error_msgs.append(f"{prefix[:-1]} is on the meta device: load it with assign=True")
            return
        # With assign, the scales say where the weight was: state_dict() puts data on the CPU.
        weight = weight.to(state_dict[f"{prefix}scale"].device if assign else self.device)
        if isinstance(weight, Int4Weight) and (assign or self.shuffled):
            weight = weight.preshuffled()
            if assign and weight.shuffled:  # a write to shared scales would miss our nibbles
                weight = replace(weight, scale=weight.scale.clone(), zero=weight.zero.clone())
        scale = self.scale
        if not assign:
            own = _tensors(self.quantized())
            copies = {name: _copy(own[name], new) for name, new in _tensors(weight).items()}
            weight = replace(weight, **copies)  # type: ignore[arg-type]
        self._hold(weight)
        if self.scale is scale:
            self._mirror.refresh(self.data)
        else:
            self._mirror.release()


def check_before_loading(module: nn.Module) -> None:
    """Makes `module.load_state_dict` check all quantized experts before it changes anything."""
    if not any(getattr(h, "hook", h) is _check for h in module._load_state_dict_pre_hooks.values()):
        module.register_load_state_dict_pre_hook(_check)


def _check(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    try:
        for path, child in module.named_modules(prefix=prefix.removesuffix(".")):
            if isinstance(child, PackedWeight):
                child.read(state, f"{path}.")
            elif any(isinstance(part, PackedWeight) for part in child.children()):
                for key, parameter in child.named_parameters(path):  # biases and adapters
                    if key in state:
                        _check_shape(key, _entry(state, key), parameter)
    except ValueError as error:  # torch's own refusals are RuntimeErrors
        raise RuntimeError(f"cannot load the state dict: {error}") from None


def _check_shape(key: str, tensor: Tensor, own: Tensor) -> None:
    if tensor.shape != own.shape:
        raise ValueError(f"{key} must have shape {list(own.shape)}, got {list(tensor.shape)}")


def _tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    tensors = {"data": weight.data, "scale": weight.scale}
    return tensors | {"zero": weight.zero} if isinstance(weight, Int4Weight) else tensors


def _entry(state: Mapping[str, Any], key: str) -> Tensor:
    if not isinstance(state.get(key), Tensor):
        got = type(state[key]).__name__ if key in state else "no such key"
        raise ValueError(f"{key} must be a tensor, got {got}")
    return state[key]


def _copy(own: Tensor, new: Tensor) -> Tensor:
    """Copies in place, as CUDA graphs need, unless that would round the checkpoint's values."""
    return own.copy_(new) if own.dtype == new.dtype else new.clone()


def _holds_fp8_nan(data: Tensor) -> bool:
    """NaN's bits are the extremes of an integer view, which needs no temporary to search."""
    if data.dtype not in FP8_DTYPES or not data.numel():
        return False
    if data.dtype == torch.float8_e4m3fnuz:
        return bool(data.view(torch.int8).amin() == -128)
    return bool(data.view(torch.int8).amax() == 127 or data.view(torch.uint8).amax() == 255)
