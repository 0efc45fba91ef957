"""Evaluates counter thresholds, and raises and clears link alarms.

Each monitored counter has an exponentially decayed count of its recent increments. An alarm is raised when that
exceeds the limit and cleared at half the limit, so that neither one isolated error nor one error-free reading
changes its state.
"""

from typing import NamedTuple

import numpy as np

from ibweave.events import Alarm, ErrorCode, EventLog
from ibweave.fabric.model import Fabric, pad_to_length
from ibweave.perfmgr.counter_table import COLUMN_BY_COUNTER, PortCounterTable
from ibweave.perfmgr.error_codes import CONGESTION, DISCARDS, ERRORS_RISING, SATURATED
from ibweave.perfmgr.link_alarms import LinkAlarms
from ibweave.util.arrays import Floats, Ints, Mask

DECAY_TIME_S = 300.0
MAX_LIMIT_MULTIPLE = 4  # caps a decayed count, so that an alarm clears about 2 * DECAY_TIME_S after any burst


class CounterThreshold(NamedTuple):
    counter: str
    code: ErrorCode
    limit: float  # increments within DECAY_TIME_S
    label: str


THRESHOLDS = (
    CounterThreshold("symbol_errors", ERRORS_RISING, 10, "SymbolErrorCounter"),
    CounterThreshold("receive_errors", ERRORS_RISING, 5, "PortRcvErrors"),
    CounterThreshold("link_recoveries", ERRORS_RISING, 2, "LinkErrorRecoveryCounter"),
    CounterThreshold("link_downs", ERRORS_RISING, 4, "LinkDownedCounter"),  # a reboot takes a link down once or twice
    CounterThreshold("link_integrity_errors", ERRORS_RISING, 1, "LocalLinkIntegrityErrors"),
    CounterThreshold("buffer_overruns", ERRORS_RISING, 1, "ExcessiveBufferOverrunErrors"),
    # A link failure elsewhere causes a few discards.
    CounterThreshold("transmit_discards", DISCARDS, 1000, "PortXmitDiscards"),
    CounterThreshold("transmit_wait", CONGESTION, 5e6 * DECAY_TIME_S, "PortXmitWait"),
)
_COLUMNS = [COLUMN_BY_COUNTER[threshold.counter] for threshold in THRESHOLDS]
_LIMITS = np.array([threshold.limit for threshold in THRESHOLDS])
_IS_ERROR = np.array([threshold.code is ERRORS_RISING for threshold in THRESHOLDS])
_IS_SIGNAL_ERROR = _IS_ERROR & [threshold.counter != "link_downs" for threshold in THRESHOLDS]


class ThresholdEvaluator:
    def __init__(self, counter_table: PortCounterTable, event_log: EventLog) -> None:
        self._counter_table = counter_table
        self._decayed_counts = np.zeros((0, len(THRESHOLDS)), np.float32)
        self._is_exceeded: Mask = np.zeros((0, len(THRESHOLDS)), np.bool_)
        self.alarms = {code: LinkAlarms(code, event_log) for code in (ERRORS_RISING, DISCARDS, CONGESTION, SATURATED)}

    def evaluate_thresholds(self, fabric: Fabric, ports: Ints, intervals_s: Floats) -> Mask:
        """Evaluate the counter table's new reading of `ports`. Return which of them need an early recheck."""
        self._decayed_counts = pad_to_length(self._decayed_counts, fabric.port_count)
        self._is_exceeded = pad_to_length(self._is_exceeded, fabric.port_count)
        rates = self._counter_table.rates[ports][:, _COLUMNS]
        decay = np.exp(-np.nan_to_num(intervals_s) / DECAY_TIME_S)[:, None]
        decayed_counts = np.minimum(
            self._decayed_counts[ports] * decay + rates * DECAY_TIME_S * (1 - decay), MAX_LIMIT_MULTIPLE * _LIMITS
        )
        is_exceeded = decayed_counts > np.where(self._is_exceeded[ports], _LIMITS / 2, _LIMITS)
        self._decayed_counts[ports] = decayed_counts
        self._is_exceeded[ports] = is_exceeded

        for code in (ERRORS_RISING, DISCARDS, CONGESTION):
            self._update_alarms(code, fabric, ports, is_exceeded & [threshold.code is code for threshold in THRESHOLDS])
        self._update_alarms(SATURATED, fabric, ports, self._counter_table.saturated[ports][:, _COLUMNS] & _IS_ERROR)

        has_increased = (
            np.where(np.isnan(intervals_s)[:, None], self._counter_table.totals[ports][:, _COLUMNS], rates) > 0
        )
        needs_recheck: Mask = (has_increased & _IS_SIGNAL_ERROR).any(axis=1) & ~(is_exceeded & _IS_ERROR).any(axis=1)
        return needs_recheck

    def restore_alarms(self, fabric: Fabric) -> None:
        """Restore a previous master's alarms at their limits, so that they decay unless the counters still rise."""
        self._decayed_counts = np.zeros((fabric.port_count, len(THRESHOLDS)), np.float32)
        self._is_exceeded = np.zeros((fabric.port_count, len(THRESHOLDS)), np.bool_)
        for code, alarms in self.alarms.items():
            for alarm in alarms.get_restored_alarms(fabric):
                port = alarm.ports[0]
                alarms.by_port[port] = alarm
                is_cause = np.array(
                    [threshold.code is code and threshold.counter in alarm.causes for threshold in THRESHOLDS]
                )
                self._decayed_counts[port, is_cause] = _LIMITS[is_cause]
                self._is_exceeded[port, is_cause] = True

    def remove_obsolete_alarms(self, fabric: Fabric, now: float, monitored_ports: Ints) -> None:
        for alarms in self.alarms.values():
            obsolete_ports = alarms.remove_obsolete_alarms(fabric, now, monitored_ports)
            self._decayed_counts[obsolete_ports] = 0
            self._is_exceeded[obsolete_ports] = False
            alarms.publish_alarms()

    def reset_ports(self, ports: Ints) -> None:
        ports = ports[ports < len(self._decayed_counts)]
        self._decayed_counts[ports] = 0
        self._is_exceeded[ports] = False

    def _update_alarms(self, code: ErrorCode, fabric: Fabric, ports: Ints, is_exceeded: Mask) -> None:
        alarms = self.alarms[code].by_port
        previous = {port: alarms.pop(port) for port in alarms.keys() & set(ports.tolist())}
        has_alarm = is_exceeded.any(axis=1)
        for port, is_cause in zip(ports[has_alarm].tolist(), is_exceeded[has_alarm], strict=True):
            alarms[port] = self._build_alarm(code, fabric, port, is_cause)
        if previous or has_alarm.any():
            self.alarms[code].publish_alarms()

    def _build_alarm(self, code: ErrorCode, fabric: Fabric, port: int, is_cause: Mask) -> Alarm:
        totals = self._counter_table.totals[port, _COLUMNS]
        remote = int(fabric.peer[port])
        exceeded_indexes = np.flatnonzero(is_cause)
        counts = " and ".join(f"{THRESHOLDS[index].label} {totals[index]:,}" for index in exceeded_indexes)
        trend = "saturated" if code is SATURATED else "rising"
        message = f"{fabric.format_port(port)}: {counts} ({trend}) on the link to {fabric.format_port(remote)}"
        return Alarm(message, (port, remote), causes=tuple(THRESHOLDS[index].counter for index in exceeded_indexes))
