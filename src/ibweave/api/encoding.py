"""The JSON encoder of every API response."""

import msgspec
import numpy as np


def encode_json(value: object) -> bytes:
    """NumPy scalars and arrays are encoded as the equivalent built-in types."""
    return msgspec.json.encode(value, enc_hook=_convert_numpy_value)


def _convert_numpy_value(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise NotImplementedError(f"Type {type(value).__name__} has no JSON encoding")
