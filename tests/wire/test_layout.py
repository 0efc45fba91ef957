import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ibweave.wire.layout import Field, Layout

SIZE = 24
records = st.binary(min_size=SIZE, max_size=SIZE)
any_fields = st.builds(Field, st.integers(0, 63), st.integers(1, 128))
word_fields = st.builds(Field, st.integers(0, 100), st.integers(1, 64)).filter(
    lambda f: f.span.stop - f.span.start <= 8
)


def format_bits(data):
    return "".join(f"{byte:08b}" for byte in data)


def convert_to_rows(record_list):
    return np.array([list(data) for data in record_list], np.uint8).reshape(-1, SIZE)


@given(any_fields, records)
def test_get_reads_bits_at_offset(field, data):
    assert field.get(data) == int(format_bits(data)[field.offset :][: field.width], 2)
    assert field.add_byte_offset(3).get(b"abc" + data) == field.get(data)


@given(any_fields, records, st.integers(0, 2**128))
def test_put_changes_only_field_bits(field, data, value):
    value %= 1 << field.width
    changed = bytearray(data)
    before = format_bits(data)
    field.put(changed, value)
    assert (
        format_bits(changed) == f"{before[: field.offset]}{value:0{field.width}b}{before[field.offset + field.width :]}"
    )


@given(any_fields)
def test_put_rejects_out_of_range_value(field):
    for value in (-1, 1 << field.width):
        with pytest.raises(ValueError, match=f"{value} .* {field.width} bits"):
            field.put(bytearray(SIZE), value)


@given(word_fields, st.lists(records, max_size=4))
def test_columns_match_single_record_values(field, record_list):
    expected = [field.get(data) for data in record_list]
    assert field.get_uint64_column(convert_to_rows(record_list)).tolist() == expected
    if field.width < 64:
        assert field.get_column(convert_to_rows(record_list)).tolist() == expected


@given(word_fields, st.lists(st.tuples(records, st.integers(0, 2**64 - 1)), min_size=1, max_size=4), st.booleans())
@example(Field(8, 16), [(bytes(SIZE), 0x1234)], True)
def test_set_column_matches_put(field, cases, is_scalar):
    values = [(cases[0][1] if is_scalar else value) % (1 << field.width) for _, value in cases]
    rows = convert_to_rows([data for data, _ in cases])
    expected = [bytearray(data) for data, _ in cases]
    field.set_column(rows, values[0] if is_scalar else np.array(values, np.uint64))
    for data, value in zip(expected, values, strict=True):
        field.put(data, value)
    assert [bytes(row) for row in rows] == expected


def test_subclass_inherits_parent_fields():
    class Base(Layout, size=2):
        kind = Field(0, 4)
        reserved = Field(4, 4)

    class Derived(Base, size=3):
        count = Field(12, 12)

    assert Derived.pack(kind=9, count=0x123) == bytes(Derived.pack_rows(1, kind=9, count=0x123)) == b"\x90\x01\x23"
    assert repr(Derived(b"\x9f\x01\x23")) == "Derived(kind=0x9, count=0x123)"
    assert list(Base.fields) == ["kind", "reserved"]
