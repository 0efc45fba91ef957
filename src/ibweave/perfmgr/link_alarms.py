"""The counter alarms of one error code, which persist across a link flap."""

import numpy as np

from ibweave.events import Alarm, ErrorCode, EventLog
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints

LINK_DOWN_TIMEOUT_S = 120.0  # an alarm is cleared once its link has been down for this long


class LinkAlarms:
    def __init__(self, code: ErrorCode, event_log: EventLog) -> None:
        self.code = code
        self._event_log = event_log
        self.by_port: dict[int, Alarm] = {}  # `Alarm.ports` holds both ends of the link
        self._deadlines: dict[int, float] = {}  # by port, for links that are down

    def get_restored_alarms(self, fabric: Fabric) -> list[Alarm]:
        """Return this code's alarms restored from a previous master SM."""
        restored = self._event_log.get_restored_alarms().get(self.code, [])
        return [alarm for alarm in restored if len(alarm.ports) == 2 and max(alarm.ports) < fabric.port_count]

    def get_down_link_alarms(self) -> dict[int, Alarm]:
        return {port: self.by_port[port] for port in self._deadlines}

    def remove_obsolete_alarms(self, fabric: Fabric, now: float, monitored_ports: Ints | None = None) -> list[int]:
        """Remove the alarms of links that are recabled, down past the timeout, or up and not in `monitored_ports`.

        Return their ports. Call `publish_alarms` afterwards.
        """
        ports = np.array(list(self.by_port), np.int64)
        is_monitored = np.ones(len(ports), np.bool_) if monitored_ports is None else np.isin(ports, monitored_ports)
        deadlines = {}
        obsolete_ports = []
        for port, monitored in zip(ports.tolist(), is_monitored.tolist(), strict=True):
            local, remote = self.by_port[port].ports
            deadline = self._deadlines.get(port, now + LINK_DOWN_TIMEOUT_S)
            if fabric.peer[local] == fabric.peer[remote] == NONE and now < deadline:
                deadlines[port] = deadline
            elif fabric.peer[local] != remote or not monitored:
                obsolete_ports.append(port)
                del self.by_port[port]
        self._deadlines = deadlines
        return obsolete_ports

    def is_expiry_due(self, now: float) -> bool:
        return any(deadline <= now for deadline in self._deadlines.values())

    def publish_alarms(self) -> None:
        self._event_log.set_active_alarms(self.code, self.by_port)

    def withdraw_alarms(self) -> None:
        """Drop every alarm without logging it as cleared: another master SM evaluates it now."""
        self.by_port = {}
        self._deadlines = {}
        self._event_log.withdraw_alarms(range(self.code.number, self.code.number + 1))
