"""The error that users are meant to read."""

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType


class InputError(ValueError):
    """A file, setting or request is wrong. The message names the cause; commands print it alone."""


@contextlib.contextmanager
def blaming(subject: object, *causes: type[Exception]) -> Iterator[None]:
    """Reports an `InputError`, or any of `causes`, as an `InputError` about `subject`."""
    caught: tuple[type[Exception], ...] = (InputError, *causes)
    try:
        yield
    except caught as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{subject}: {reason}") from error


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """An error for a mistyped name, with the nearest right one."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def require_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs {error.name}. In the checkout, run: pip install ".[{extra}]"'
        ) from error
