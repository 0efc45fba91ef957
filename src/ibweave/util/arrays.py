"""Array type aliases, and array functions that NumPy lacks."""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.uint8]  # two-dimensional: one wire record per row
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Guids = NDArray[np.uint64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def concatenate_ranges(starts: Ints, counts: Ints) -> Ints:
    """Concatenate `arange(start, start + count)` over every pair."""
    ends = np.cumsum(counts)
    result: Ints = np.repeat(starts - (ends - counts), counts) + np.arange(counts.sum())
    return result


def count_prior_occurrences(keys: Ints) -> Ints:
    """Return, for each of `keys`, the number of equal keys before it."""
    if len(keys) < 2:  # fast path for polls, which are single requests
        return np.zeros(len(keys), np.int64)
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    result = np.empty(len(keys), np.int64)
    result[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return result
