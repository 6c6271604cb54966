"""The two ways in which the connector reaches parts of vLLM that no hook hands to it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def calling_instance(kind: type) -> Any:
    """The nearest object of this class that has a method on the call stack, or None."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def intercept(target: object, method_name: str, wrapper: Callable[..., Any]) -> None:
    """Sends one object's calls of a method to `wrapper`, with the method as first argument."""
    method = getattr(target, method_name)

    @functools.wraps(method)
    def intercepted(*arguments: Any, **named: Any) -> Any:
        return wrapper(method, *arguments, **named)

    setattr(target, method_name, intercepted)
