"""The adaptive routing state of one switch. Its groups survive LFT Sets, which is the worst case for a new SM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ibweave.wire.nvidia import AR_FEATURE_NAMES, ARInfo

QUANTUM_DEVICE_ID = 0xD2F0
POWER_ON_AR_INFO = ARInfo.pack(group_cap=2048)


@dataclass
class AdaptiveRouting:
    info: ARInfo = field(default_factory=lambda: ARInfo(POWER_ON_AR_INFO))
    groups: Mapping[int, Sequence[int]] = field(default_factory=dict)  # port numbers, by DLID
    is_read_only: bool = False  # a firmware fault: Sets succeed and change nothing

    def reset(self) -> None:
        self.info = ARInfo(POWER_ON_AR_INFO)
        self.groups = {}

    def apply_set(self, data: bytes) -> bool:
        """Store the enable bits. Return False if `data` changes any other field."""
        updated = self.info.replace(**{bit.name: bit.get(data) for bit in AR_FEATURE_NAMES})
        if updated == data and not self.is_read_only:
            self.info = ARInfo(updated)
        return updated == data

    def select_port(self, dlid: int, static_port_number: int, is_static_link_up: bool) -> int:
        """Return the egress port number. A group member other than the LFT's is preferred, to expose stale groups."""
        info = self.info
        if info.ar_enabled or info.hbf_enabled or (info.fault_routing_enabled and not is_static_link_up):
            alternatives = (number for number in self.groups.get(dlid, ()) if number != static_port_number)
            return next(alternatives, static_port_number)
        return static_port_number
