"""Adapters for other libraries, each imported when it is first named."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("fbgemm", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
