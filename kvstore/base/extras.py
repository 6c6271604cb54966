"""The check that the packages of an optional extra are installed."""

from importlib.util import find_spec


def require_extra(extra: str, *modules: str) -> None:
    """Raises ModuleNotFoundError, naming the extra, if one of `modules` is not installed."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise ModuleNotFoundError(
            f"this needs {' and '.join(missing)}: install kvstore with its `{extra}` extra, "
            f'such as with `pip install ".[{extra}]"` in the checkout',
            name=missing[0],
        )
