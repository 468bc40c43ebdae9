"""Writing files so that a crash or a full disk never leaves half of one."""

import csv
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a stream whose content takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}. Fix that and run the same command again.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as stream:
        stream.write(content)


def write_json(path: Path, content: Any, indent: int = 2) -> None:
    write_bytes(path, json.dumps(content, indent=indent, allow_nan=False).encode() + b"\n")


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """CSV lines in which no text cell can run as a spreadsheet formula."""
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def digest(*parts: object) -> str:
    """A short, stable name for values that JSON or `str` can express."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
