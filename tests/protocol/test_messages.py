"""Encoding and decoding of messages, packed arrays and record headers."""

from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from featurestream import limits
from featurestream.columns import Block
from featurestream.errors import InputError, JobError, StateError
from featurestream.jobs.state import JobStateRecord
from featurestream.protocol import events, messages
from featurestream.protocol.messages import Columns, Open, Packed
from featurestream.protocol.records import RecordHeaders
from featurestream.storage import decode_state
from tests.jobs.mutation import HEADER_NAMES, MALFORMED_FRAGMENTS

CODECS = st.sampled_from([msgspec.json, msgspec.msgpack])
BIT_PATTERNS = st.integers(0, 2**64 - 1).map(lambda bits: np.uint64(bits).view(np.float64))
ELEMENTS = [st.integers(-129, 128), st.integers(-(2**31), 2**31), st.floats(width=32), BIT_PATTERNS]
SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=12)
DENSE_ARRAYS = st.one_of(
    arrays(np.float64, SHAPES, elements=elements, fill=st.nothing()) for elements in ELEMENTS
)
SPARSE_ARRAYS = st.one_of(
    arrays(np.float64, (3, 300), elements=elements | st.just(-0.0), fill=st.just(0.0))
    for elements in ELEMENTS
)

deterministic = settings(max_examples=150, deadline=None, derandomize=True)


def encode_and_decode(codec, values):
    names = [f"c{index}" for index in range(len(values))]
    block = Block(names, values, np.zeros(len(values), bool))
    return messages.decode_message(codec.encode(Columns.from_block(block)))


@deterministic
@given(DENSE_ARRAYS | SPARSE_ARRAYS, CODECS)
def test_values_round_trip_bit_for_bit(values, codec):
    decoded = encode_and_decode(codec, values).to_block().values
    assert (decoded.shape, decoded.tobytes()) == (values.shape, values.tobytes())


def test_packing_chooses_the_smallest_representation():
    dense = encode_and_decode(msgspec.msgpack, np.ones((2, 50))).values
    sparse = encode_and_decode(msgspec.msgpack, np.eye(2, 50) * 0.1).values
    assert dense == Packed("int8", 50, b"\1" * 100)
    assert sparse.counts is not None


@pytest.mark.parametrize(
    ("counts", "indices"),
    [([2], [1, 1]), ([2], [0, 2]), ([1], [0, 1]), (None, [0, 1]), ([2], None)],
)
def test_sparse_values_need_unique_row_indices_in_range(counts, indices):
    buffers = (values and np.array(values, "<u4").tobytes() for values in (counts, indices))
    with pytest.raises(InputError):
        Packed("int8", 2, b"\1\2", *buffers).to_values(1)


def test_packed_values_do_not_count_towards_the_unpacked_bytes_limit():
    row_count = limits.UNPACKED_BYTES.maximum // 8 + 1
    columns = Columns(["tall"], Packed("float64", row_count, bytes(8 * row_count)))
    for message in columns, Open(columns):
        assert messages.decode_message(messages.encode_message(message)) == message


@pytest.mark.parametrize("fragment", MALFORMED_FRAGMENTS, ids=range(len(MALFORMED_FRAGMENTS)))
def test_malformed_field_is_rejected_without_allocating_its_declared_length(fragment):
    with pytest.raises(InputError):
        messages.decode_message(b"\x82\xa4type\xa7columns\xa5names" + fragment)


@deterministic
@given(st.binary(max_size=40), st.integers(0, 90), CODECS)
def test_decoders_raise_only_their_documented_errors(noise, index, codec):
    valid = codec.encode(Columns(["a"], Packed.from_values(np.eye(1, 20))))
    for body in noise, valid[:index] + noise[:2] + valid[index + 2 :]:
        with suppress(InputError):
            assert len(messages.decode_message(body).to_block()) == 1
        with pytest.raises(JobError):
            events.decode_event(body)
        with pytest.raises(JobError):
            events.decode_status(body)
        with pytest.raises(StateError):
            decode_state(body, JobStateRecord)


@deterministic
@given(
    st.dictionaries(
        st.sampled_from(HEADER_NAMES),
        st.none() | st.binary(max_size=3) | st.integers().map(lambda value: b"%d" % value),
    )
)
def test_headers_are_rejected_or_round_trip(raw_headers):
    with suppress(InputError):
        headers = RecordHeaders.from_kafka(list(raw_headers.items()))
        assert RecordHeaders.from_kafka(headers.to_kafka()) == headers
