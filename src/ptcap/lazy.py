"""A package's public names, each imported on first use so that start-up stays short."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping


def export(package: str, modules: Mapping[str, str], *, subpackages: str = "") -> None:
    """`modules` maps modules of ptcap to their names, which spaces separate."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def find(name: str) -> object:
        if name in subpackages.split():
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"ptcap.{homes[name]}"), name)

    namespace = vars(sys.modules[package])
    public = namespace.setdefault("__all__", sorted(homes))
    namespace.update(__getattr__=find, __dir__=lambda: [*public, *subpackages.split()])
