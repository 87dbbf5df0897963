"""Simulation of how applicants adapt to what they learn of a fairness constraint."""

from importlib import import_module
from typing import Any

import lazy_loader

# The public names are listed in `__init__.pyi`. Each is imported on first use, since Mesa and
# scikit-learn alone take over a second.
_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    """Return the public attribute `name`, importing its module on first use."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    return _load_attribute(name)
