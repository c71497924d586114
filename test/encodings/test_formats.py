"""What every registered format must do."""

import numpy as np
import pytest

from kpad.encodings import Layout
from kpad.encodings.formats import (
    FORMATS,
    QUANTIZED_ROWS,
    Codes,
    Ggml,
    Grouped,
    PairedRows,
    Rotated,
    find_format,
)
from kpad.encodings.formats.fields import DTYPES

DEPTH, COLUMNS, PANEL = 512, 11, 4
PACKED = [
    tiled
    for known in FORMATS
    if not isinstance(known, Ggml | Rotated)  # test/kernels/test_{ggml,rotated}.py have these
    for k_tile in known.k_tiles
    if (tiled := known.tiled(k_tile)).fits(in_panels=True)
]


def given_weights(stored, random):
    """[column, k] values that the format holds exactly, with the array and format to pack."""
    if not isinstance(stored, Codes):
        values = random.integers(-8, 8, (COLUMNS, DEPTH))
        if isinstance(stored, Grouped):  # its scales come out as 1
            values[:, :: stored.group] = -stored.middle
        values = values.astype("i1" if stored.holds == "i8" else "f")
        return values, values, find_format("")
    given, groups = stored.tiled(0), (COLUMNS, DEPTH // stored.group)
    codes = random.integers(0, 1 << stored.bits, (COLUMNS, DEPTH), np.uint8)
    scales = random.normal(size=groups).astype(DTYPES[stored.scale_type])
    zeros = {
        "integer": random.integers(0, 1 << stored.bits, groups, np.uint8),
        "float": random.normal(size=groups).astype(scales.dtype),
        "symmetric": None,
    }[stored.zero_points]
    origins = stored.middle if zeros is None else zeros.astype("f").repeat(stored.group, 1)
    values = (codes.astype("f") - origins) * scales.astype("f").repeat(stored.group, 1)
    return values, given.records(codes, scales, zeros), given


@pytest.mark.parametrize("k", [0, 1])
def test_each_format_packs_to_its_size_and_unpacks_to_the_same_values(k):
    random = np.random.default_rng(0)
    for stored in PACKED:
        values, array, given = given_weights(stored, random)
        values, array = (values, array) if k else (values.T, array.T)
        zeros = -DEPTH % stored.k_unit
        layout = Layout((k,), zeros, panel=PANEL, panel_dim=1 - k).with_format(stored)
        assert layout.format == stored
        storage = layout.pack(array, given)
        assert list(storage.shape) == layout.storage_shape(values.shape), stored
        assert storage.itemsize == stored.element_bytes(values.itemsize), stored
        slack = 0.5 if stored.name == "int8" else 0
        np.testing.assert_allclose(layout.unpack(storage, values.shape), values, 0, slack)


def test_offsets_lead_to_each_weights_code_and_scale():
    random = np.random.default_rng(1)
    for stored in (known for known in PACKED if isinstance(known, Codes)):
        _, records, given = given_weights(stored, random)
        layout = Layout((1,), panel=PANEL, panel_dim=0).with_format(stored)
        memory = layout.pack(records, given).view(np.uint8).ravel()
        codes = given.codes_of(records).reshape(COLUMNS, DEPTH)
        scales = records["scales"].reshape(COLUMNS, -1)
        for column, k in random.integers(0, codes.shape, (8, 2)).tolist():
            shift = k % stored.steps_in_word // stored.word * stored.bits
            byte = int(memory[layout.offset((column, k), codes.shape)])
            assert byte >> shift & (1 << stored.bits) - 1 == codes[column, k], stored
            first = layout.offset((column, k), codes.shape, "scales")
            [scale] = memory[first : first + scales.itemsize].view(scales.dtype)
            assert scale == scales[column, k // stored.group], stored


def test_a_quantized_row_keeps_each_groups_scale_after_its_codes():
    layout = Layout((1,), zeros=4).with_format(QUANTIZED_ROWS)
    assert layout.storage_shape((3, 60)) == [3, 80]
    offsets = [layout.offset((2, 37), (3, 60), field) for field in ("", "scales", "corrections")]
    assert offsets == [205, 232, 236]


def test_the_records_of_paired_rows_lie_together_for_each_stretch_of_k():
    layout, shape = Layout((2,)).with_format(PairedRows(0, 32)), (2, 3, 64)
    assert layout.storage_shape(shape) == [2, 3, 96]
    places = [(0, 0, 1), (0, 1, 0), (1, 0, 0), (0, 0, 32), (1, 2, 63)]
    assert [layout.offset(place, shape) for place in places] == [1, 48, 144, 288, 559]
    assert layout.offset((1, 2, 63), shape, "scales") == 560


def test_a_weight_is_packed_in_parts():
    values = np.random.default_rng(2).normal(size=(2, 700, 1000)).astype("f")
    layout = Layout((1,), zeros=3, panel=48, panel_dim=2)
    np.testing.assert_array_equal(layout.unpack(layout.pack(values), values.shape), values)
