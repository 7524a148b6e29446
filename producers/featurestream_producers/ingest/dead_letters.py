"""The dead-letter file (`--set-aside`): each unusable record as a JSON line, with its cause."""

import logging
from collections import Counter
from collections.abc import Callable
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Literal, Self

import msgspec

from featurestream.errors import InputError
from featurestream_producers.ingest.config import to_text

# Not a `type` statement, which `typing.get_args` cannot inspect.
DeadLetterKind = Literal["bad", "late", "future", "late-label"]

MAX_FILE_BYTES = 100 * 2**20
MAX_RECORD_LENGTH = 100_000
MAX_CAUSE_LENGTH = 500


class DeadLetter(msgspec.Struct):
    kind: DeadLetterKind
    cause: str
    location: str | None = msgspec.field(name="place")
    partition: int | None
    offset: int | None
    record: str


class DeadLetterWriter:
    """Counts dead letters and appends them to `path`, which is created on the first write.

    `on_sample` is called after the 1st, 10th, 100th, ... dead letter of each kind is written.
    """

    def __init__(self, path: Path, on_sample: Callable[[DeadLetter], None] | None = None) -> None:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: directory {path.parent} does not exist")
        self.path = path
        self.counts: Counter[DeadLetterKind] = Counter()
        self._on_sample = on_sample
        self._handler = RotatingFileHandler(
            path, maxBytes=MAX_FILE_BYTES, backupCount=1, encoding="utf-8", delay=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handler.close()

    def write_letter(self, letter: DeadLetter) -> None:
        letter.record = letter.record[:MAX_RECORD_LENGTH]
        letter.cause = to_text(letter.cause[:MAX_CAUSE_LENGTH])
        self._handler.emit(logging.makeLogRecord({"msg": msgspec.json.encode(letter).decode()}))
        self.counts[letter.kind] += 1
        if self._on_sample and str(self.counts[letter.kind]).rstrip("0") == "1":
            self._on_sample(letter)
