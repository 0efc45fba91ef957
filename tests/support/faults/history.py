"""A model of what the operator requested, and of which SMs are certain to have it. It uses no product code.

The configuration is a set of registers. A membership register is (PKey, port GUID), and a drain register is the
drain's target. Register values are ordered: a lower value is narrower.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

ABSENT, LIMITED, FULL = range(3)
LEVEL_BY_NAME = {"limited": LIMITED, "full": FULL}
DRAINED, UNDRAINED = range(2)


@dataclass(eq=False)
class Write:
    value: int
    sm_port: int | None  # of the SM that received the request
    start_time: float
    predecessors: frozenset = frozenset()  # the writes that this SM was certain to have at `start_time`
    end_time: float = math.inf
    is_committed: bool = False  # acknowledged, and a change of the value; any other write may or may not take effect


class History:
    def __init__(self):
        self.writes = defaultdict(list)  # by register, in order of start time
        self.known_writes = defaultdict(dict)  # by SM port: {committed write: since when that SM has it}
        self.known_peers = defaultdict(set)  # by SM port

    def begin_write(self, register, value, sm_port, now):
        write = Write(value, sm_port, now, frozenset(self.known_writes[sm_port]))
        self.writes[register].append(write)
        return write

    def commit_write(self, write, sm_ports):
        """Record an acknowledgement, which promises that the SMs at `sm_ports` have `write` on disk."""
        write.is_committed = True
        for port in sm_ports:
            self.known_writes[port][write] = write.end_time

    def record_synchronization(self, master, standby, now):
        for port, peer in ((master, standby), (standby, master)):
            self.known_peers[port].add(peer)
            self.known_writes[port] = dict.fromkeys(self.known_writes[peer], now) | self.known_writes[port]

    def has_concurrent_writes(self):
        """Return whether an SM may have accepted a write without having an earlier one of another SM."""
        writes = [write for writes in self.writes.values() for write in writes if write.sm_port is not None]
        return any(
            first.sm_port != second.sm_port
            and first.start_time <= second.start_time
            and first not in second.predecessors
            for first in writes
            for second in writes
        )

    def get_possible_values(self, register, is_known=lambda write: True):
        """Return the values that `register` may have at an SM that has the committed writes for which `is_known`.

        The first set needs no explanation. The second is narrower, and results only from a conflict.
        """
        writes = self.writes.get(register, ())
        committed = [write for write in writes if write.is_committed and is_known(write)]
        if not committed:
            return {ABSENT if isinstance(register, tuple) else UNDRAINED, *(write.value for write in writes)}, set()
        last = committed[-1]
        values = {write.value for write in writes if write.end_time >= last.start_time}
        overwritten = set().union(*(write.predecessors for write in committed))
        return values, {write.value for write in writes if write not in overwritten and write.value < max(values)}
