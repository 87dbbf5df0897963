"""Numba compilation with a disk cache that is keyed by bytecode."""

import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc


class _BytecodeCache(FunctionCache):
    """A cache whose entries are valid until a function that they contain changes.

    Numba's own cache is keyed by the timestamp of the entry point's file. Editing a comment there
    invalidates it, and editing a callee in another file does not.
    """

    _cache_file: Any

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached overload or None. Callees are defined by now, so hash them first."""
        # With the digest in the file name, a process cannot read another version's machine code
        # while a second process is replacing it.
        digest = hash_code(self._py_func)
        name = f"{self._py_func.__name__}-{digest[:16]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, digest)
        return super().load_overload(sig, target_context)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Return an overload's key. Numba's pickles closures, which differ between processes."""
        return sig, codegen.magic_tuple()

    def _guard_against_spurious_io_errors(self) -> Any:
        """Ignore a read-only directory or a full disk, which would otherwise end the program."""
        return suppress(OSError)


def jit_with_cache(**options: Any) -> Callable[[Any], Any]:
    """Return a decorator like `numba.njit(cache=True, **options)`."""

    def decorate(function: Any) -> Any:
        dispatcher = numba.njit(function, **options)
        with suppress(RuntimeError):  # no directory is writable
            dispatcher._cache = _BytecodeCache(function)
        return dispatcher

    return decorate


def compile_c_function(function: Any, signature: Any, cache: bool, **options: Any) -> Any:
    """Return `function` compiled now, like `numba.cfunc(signature, cache=cache, **options)`."""
    c_function = CFunc(function, (signature.args, signature.return_type), {}, options)
    if cache:
        with suppress(RuntimeError):  # no directory is writable
            c_function._cache = _BytecodeCache(function)
    c_function.compile()
    return c_function


def hash_code(function: Any) -> str:
    """Return a digest of the bytecode of `function`, and of every global that it depends on."""
    return hashlib.sha256(b"".join(_serialise_value(function, {}))).hexdigest()


def _serialise_value(value: Any, visited: dict[Any, int]) -> Iterator[bytes]:
    """Yield the bytes that determine how `value` compiles. `visited` numbers the functions seen."""
    if isinstance(options := getattr(value, "targetoptions", None), dict):
        yield repr(sorted(options.items())).encode()
    value = inspect.unwrap(value)  # dispatchers and intrinsics wrap a Python function
    if isinstance(value, FunctionType) and value.__module__.startswith("fairveil."):
        if value not in visited:
            visited[value] = len(visited)
            yield from _serialise_code(value.__code__, value.__globals__, visited)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            for captured in (*cells, value.__defaults__):
                yield from _serialise_value(captured, visited)
        yield b"%d" % visited[value]
    elif callable(value) or isinstance(value, ModuleType):
        yield repr((getattr(value, "__name__", ""), getattr(value, "_fields", ()))).encode()
    else:
        yield pickle.dumps(value)


def _serialise_code(code: CodeType, namespace: Any, visited: dict[Any, int]) -> Iterator[bytes]:
    """Yield the bytes of `code` without its docstring, and of the globals that it reads."""
    yield code.co_code + repr(code.co_names).encode()
    for constant in code.co_consts[bool(code.co_flags & inspect.CO_HAS_DOCSTRING) :]:
        if isinstance(constant, CodeType):
            yield from _serialise_code(constant, namespace, visited)
        else:
            yield repr(constant).encode()
    for value in (namespace[name] for name in code.co_names if name in namespace):
        is_project_module = isinstance(value, ModuleType) and value.__name__.startswith("fairveil.")
        members = (
            [vars(value).get(name) for name in code.co_names] if is_project_module else [value]
        )
        for member in members:
            yield from _serialise_value(member, visited)
