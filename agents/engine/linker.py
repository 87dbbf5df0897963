"""Rebinding of portable kernel code to one compiler's primitives."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any


class Linker:
    """A linker that applies `compiler` to every function that an entry point calls, recursively.

    `primitives` maps functions to their compiled replacements, and `constants` override globals by
    name. All entry points share a compiled function, unless it calls one of the user's.
    """

    def __init__(
        self, compiler: Callable[[Any], Any], primitives: Mapping[Any, Any], **constants: int
    ) -> None:
        self._compiler, self._shared, self._constants = compiler, dict(primitives), constants

    def link_function(self, function: Any, replacements: Mapping[Any, Any] | None = None) -> Any:
        """Return an uncompiled copy of `function` whose callees are compiled.

        `replacements` maps placeholders to the user's Python functions.
        """
        user_functions, unshared = replacements or {}, dict[Any, Any]()

        def copy_function(source: Any, is_user_code: bool) -> tuple[Any, bool]:
            """Return the linked copy of `source`, and whether it contains any user code."""
            namespace, has_user_code = source.__globals__ | self._constants, is_user_code
            for name in source.__code__.co_names:
                if not isinstance(callee := namespace.get(name), FunctionType):
                    continue
                if callee not in self._shared and callee not in unshared:
                    copy, is_unshared = copy_function(
                        user_functions.get(callee, callee), is_user_code or callee in user_functions
                    )
                    (unshared if is_unshared else self._shared)[callee] = self._compiler(copy)
                namespace[name] = (self._shared | unshared)[callee]
                has_user_code |= callee in unshared
            attributes = source.__name__, source.__defaults__, source.__closure__
            return FunctionType(source.__code__, namespace, *attributes), has_user_code

        return copy_function(function, False)[0]
