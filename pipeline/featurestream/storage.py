"""The stored form of a stream, as MessagePack. ``jobs.state`` adds that of a job.

It is private, and versioned separately from the public protocol. Each ``name=`` below is a stored
key, and an array-like struct stores its fields by position.
"""

import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Final, Literal, Self, cast

import msgspec
import numpy as np
from msgspec import field
from numpy.typing import NDArray

from featurestream.atomic_file import open_atomic
from featurestream.decisions import Decision, Recipe
from featurestream.errors import InputError, StateError
from featurestream.protocol.messages import NumberType, Open, decode_array
from featurestream.protocol.records import Count

STORAGE_VERSION: Final = 2
# Version 1 differs only in Sieve's arrays, which its `set_state` migrates.
ReadableVersion = Literal[1, 2]

_CHECKSUM_BYTES = 4


class StoredArray(msgspec.Struct, array_like=True):
    """An array's little-endian bytes."""

    dtype: NumberType | Literal["bool", "uint8", "int64", "uint64"]
    shape: list[Count]
    data: bytes


class RetainedColumn(msgspec.Struct, omit_defaults=True):
    name: str
    arrays: dict[str, StoredArray]
    recipe: Recipe | None = None


class StreamState(msgspec.Struct):
    """A stream's mutable state, excluding its retained columns.

    ``decision_counts`` has a (decision type, reason, count) for each pair that has occurred.
    """

    column_count: int = field(name="seen")
    next_seq: int = field(name="seq")
    is_finished: bool = field(name="finished")
    test_count: int = field(name="tests")
    decision_counts: list[tuple[int, int, int]] = field(name="tally")
    retained_positions: list[int] = field(name="held")
    method_state: dict[str, StoredArray] = field(name="bookkeeping")
    nearest_misses: list[Decision] = []


class SavedStream(msgspec.Struct, tag="featurestream"):
    """The file of ``Stream.save``, which ends with a CRC-32."""

    open_message: Open = field(name="opening")
    state: StreamState = field(name="progress")
    columns: list[RetainedColumn]
    version: ReadableVersion = STORAGE_VERSION

    def write_file(self, path: Path) -> None:
        data = encode_state(self)
        with open_atomic(path) as file:
            file.writelines([data, _compute_checksum(data)])

    @classmethod
    def read_file(cls, path: Path) -> Self:
        content = path.read_bytes()
        data, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        # Kernels do not check the indices in a method's state, so a corrupt one must stop here.
        if checksum != _compute_checksum(data):
            raise InputError(f"{path} is not a saved stream, or is corrupt: checksum mismatch")
        try:
            return decode_state(data, cls)
        except StateError as error:
            raise InputError(f"{path} is not a saved stream: {error}") from None


def encode_state(value: msgspec.Struct) -> bytes:
    return msgspec.msgpack.encode(value)


def decode_state[T](data: bytes, state_type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=state_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StateError(
            f"the state is not of format version {STORAGE_VERSION} or earlier: {error}"
        ) from None


def encode_arrays(arrays: Mapping[str, NDArray[Any]]) -> dict[str, StoredArray]:
    return {
        name: StoredArray(
            _get_dtype_name(array.dtype),
            list(array.shape),
            array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(),
        )
        for name, array in arrays.items()
    }


def decode_arrays(arrays: Mapping[str, StoredArray]) -> dict[str, NDArray[Any]]:
    return {
        name: decode_array(array.data, array.dtype).reshape(array.shape).astype(array.dtype)
        for name, array in arrays.items()
    }


@cache
def _get_dtype_name(dtype: np.dtype[Any]) -> NumberType:
    """Cached, because ``dtype.name`` takes longer than copying a short column."""
    return cast(NumberType, dtype.name)


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")
