"""Trap generation. A trap is resent to the port's MasterSMLID until a TrapRepress arrives (IBA 14.2.5.1)."""

from collections.abc import Callable
from itertools import count

from ibweave.sim.devices.hardware import Hardware
from ibweave.wire.mad import MadClass, Method
from ibweave.wire.smp import DATA_SIZE, NodeInfo, Notice, NoticeDetails, PortInfo, Smp, SmpAttribute, Trap

_URGENT, _SECURITY, _INFORMATIONAL = 1, 2, 4
_FIRST_TID = 0x7A_0000_0001  # more than 32 bits, all of which a TrapRepress must echo


def _get_notice_type(trap: int) -> int:
    if trap >= Trap.BAD_M_KEY:
        return _SECURITY
    return _INFORMATIONAL if trap >= Trap.PORT_CHANGED else _URGENT


class TrapGenerator:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._tids = count(_FIRST_TID)
        self.send_smp: Callable[[int, int, bytes], None] = lambda port, lid, mad: None
        self.drop_all = False
        self.unrepressed: dict[int, dict[int, bytes]] = {}  # by end port and trap number

    def raise_trap(self, port: int, trap: int, **details: int) -> None:
        """Send `trap` from the end port of `port`. It replaces an unrepressed trap with the same number."""
        hardware = self._hardware
        port, node = hardware.end_port_of[port], hardware.port_node[port]
        info = PortInfo(hardware.get_port_info(port))
        if self.drop_all or not info.sm_lid or node in hardware.unpowered:
            return
        details.setdefault("switch_lid" if trap == Trap.LINK_STATE_CHANGED else "lid", info.lid)
        if trap == Trap.PORT_CHANGED:
            details["capability_mask"] = info.capability_mask
        notice = Notice(NoticeDetails.pack(**details).ljust(Notice.size, b"\0")).replace(
            is_generic=1,
            type=_get_notice_type(trap),
            producer=NodeInfo(hardware.fabric.node_info[node]).node_type,
            trap=trap,
            issuer_lid=info.lid,
        )
        mad = Smp.pack(
            base_version=1,
            mad_class=MadClass.LID_ROUTED,
            class_version=1,
            method=Method.TRAP,
            tid=next(self._tids),
            attribute=SmpAttribute.NOTICE,
            payload=int.from_bytes(notice[:DATA_SIZE]),
        )
        self.unrepressed.setdefault(port, {})[trap] = mad
        hardware.loop.schedule_event(hardware.timing.service_s, self._send_until_repressed, (port, trap, mad))

    def repress_trap(self, port: int, mad: bytearray) -> None:
        mad_by_trap = self.unrepressed.get(port, {})
        for trap in [trap for trap, trap_mad in mad_by_trap.items() if trap_mad[Smp.tid.span] == mad[Smp.tid.span]]:
            del mad_by_trap[trap]
        if not mad_by_trap:
            self.unrepressed.pop(port, None)

    def _send_until_repressed(self, raised_trap: tuple[int, int, bytes]) -> None:
        port, trap, mad = raised_trap
        if self.unrepressed.get(port, {}).get(trap) is mad:
            if not self.drop_all:
                self.send_smp(port, PortInfo.sm_lid.get(self._hardware.get_port_info(port)), mad)
            self._hardware.loop.schedule_event(
                self._hardware.timing.trap_repeat_s, self._send_until_repressed, raised_trap
            )
