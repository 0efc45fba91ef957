"""The counters of every port, as monotonic totals and as rates."""

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import pad_to_length
from ibweave.util.arrays import Floats, Ints, Mask
from ibweave.wire.pma import SELECT_ORDER

COUNTERS = SELECT_ORDER  # in column order
COLUMN_BY_COUNTER = {name: column for column, name in enumerate(COUNTERS)}

Counts = NDArray[np.uint64]


class PortCounterTable:
    """Arrays by [port, column], written in the event loop. They may be shorter than the fabric's port count.

    A total starts at the device's value, so it agrees with `perfquery` until the counter is cleared.
    """

    def __init__(self) -> None:
        self.totals: Counts = np.zeros((0, len(COUNTERS)), np.uint64)
        self.rates = np.zeros((0, len(COUNTERS)), np.float32)  # per second, between the last two readings
        self.saturated: Mask = np.zeros((0, len(COUNTERS)), np.bool_)  # the total is then only a lower bound
        self.read_times: Floats = np.zeros(0)  # by port, in event loop time; NaN before the first reading
        self._device_values: Counts = self.totals.copy()  # the device's values after the last Get or Set

    def ensure_port_count(self, port_count: int) -> None:
        self.totals = pad_to_length(self.totals, port_count)
        self._device_values = pad_to_length(self._device_values, port_count)
        self.rates = pad_to_length(self.rates, port_count)
        self.saturated = pad_to_length(self.saturated, port_count)
        self.read_times = pad_to_length(self.read_times, port_count, np.nan)

    def reset_ports(self, ports: Ints) -> None:
        self.totals[ports] = self._device_values[ports] = self.rates[ports] = self.saturated[ports] = 0
        self.read_times[ports] = np.nan

    def record_reading(self, ports: Ints, values: Counts, saturated: Mask, now: float) -> Floats:
        """Record a reading. Return each port's seconds since its previous reading, or NaN if there was none."""
        previous = self._device_values[ports]
        # Counters never wrap, so a decrease is a reset.
        deltas = np.where(values >= previous, values - previous, values)
        intervals_s: Floats = np.maximum(now - self.read_times[ports], 1e-6)
        self.totals[ports] += deltas
        self.rates[ports] = np.nan_to_num(deltas / intervals_s[:, None])
        self._device_values[ports] = values
        self.saturated[ports] = saturated
        self.read_times[ports] = now
        return intervals_s

    def reset_rates(self) -> None:
        """Discard the read times, so that no rate spans a period under another master SM."""
        self.rates[:] = 0
        self.read_times[:] = np.nan

    def record_cleared(self, ports: Ints, cleared: Mask) -> None:
        self._device_values[ports] *= ~cleared
