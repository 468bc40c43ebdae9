"""Errors that the user can fix, shown without a traceback."""

import sys
from collections.abc import Sequence
from types import TracebackType


class InputError(Exception):
    """The message names the cause and the fix."""


def listed(items: Sequence[str], most: int = 10) -> str:
    """Indented lines for a message, cut short when there are many."""
    rest = [f"... and {len(items) - most} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])


def show_errors_plainly() -> None:
    """Print only the message of an `InputError` or `OSError`, however deeply MONAI's config parser wrapped it."""

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError | OSError):
            cause = cause.__cause__
        if cause is None:
            sys.__excepthook__(kind, error, traceback)
        else:
            print(f"\nError: {cause}", file=sys.stderr)

    sys.excepthook = hook
