"""A fake CuPy, backed by NumPy. As in CuPy, mixing its arrays with NumPy's is an error."""

from types import ModuleType

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# The CuPy functions that fairveil may call. A test checks that CuPy has each of them.
FUNCTIONS = (
    "arange", "broadcast_to", "concatenate", "count_nonzero", "flatnonzero", "full", "isfinite",
    "stack", "tanh", "vstack", "where", "zeros",
)  # fmt: skip


def unwrap_arrays(value):
    """Return `value` with each `DeviceArray` unwrapped. A NumPy array raises `TypeError`."""
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap_arrays, value))
    return value.host if isinstance(value, DeviceArray) else value


def wrap_result(result):
    """Return a NumPy array or scalar as a `DeviceArray`, and anything else unchanged."""
    return (
        DeviceArray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result
    )


def wrap_function(function):
    """Return a version of the NumPy `function` that takes and returns device arrays."""

    def call(*args, **kwargs):
        return wrap_result(
            function(*unwrap_arrays(args), **{k: unwrap_arrays(v) for k, v in kwargs.items()})
        )

    return call


class DeviceArray(NDArrayOperatorsMixin):
    """A fake CuPy array, whose data is the NumPy array `host`."""

    def __init__(self, host):
        self.host = host

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return wrap_function(getattr(ufunc, method))(*inputs, **kwargs)

    def __getattr__(self, name):
        if name.startswith("__") or name == "ctypes":
            raise AttributeError(name)
        attribute = getattr(self.host, name)
        return wrap_function(attribute) if callable(attribute) else wrap_result(attribute)

    def __getitem__(self, index):
        return wrap_result(self.host[unwrap_arrays(index)])

    def __setitem__(self, index, values):
        self.host[unwrap_arrays(index)] = unwrap_arrays(values)

    def __iter__(self):
        return map(wrap_result, self.host)

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.host)

    def __int__(self):
        return int(self.host)

    def __float__(self):
        return float(self.host)


def asarray(values, dtype=None):
    """Return `values` as a `DeviceArray`."""
    if isinstance(values, DeviceArray):
        return DeviceArray(np.asarray(values.host, dtype))
    return DeviceArray(np.array(values, dtype))  # a copy, as on a real device


xp = ModuleType("strict_cupy")
vars(xp).update({name: wrap_function(getattr(np, name)) for name in FUNCTIONS})
xp.asarray, xp.asnumpy = asarray, lambda array: np.array(getattr(array, "host", array))
