"""Atomic replacement of a file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces ``path`` only if the block succeeds.

    An existing file keeps its mode, and a symbolic link its target. Raises ``OSError``.
    """
    destination = path.resolve()
    temporary_path = destination.with_name(f".featurestream-{os.urandom(6).hex()}")
    try:
        with temporary_path.open("xb") as file:
            if destination.exists():
                shutil.copymode(destination, temporary_path)
            yield file
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)
