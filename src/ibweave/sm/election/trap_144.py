"""Trap 144, which makes the master read this SM's SMInfo again."""

from ibweave.sm.context import SmContext
from ibweave.util.backoff import compute_backoff
from ibweave.util.clock import get_loop_time
from ibweave.wire.mad import MadClass, Method
from ibweave.wire.smp import NodeInfo, Notice, NoticeDetails, PortInfo, Smp, SmpAttribute, Trap
from ibweave.wire.umad import Header

NOTICE_TYPE_INFORMATIONAL = 4
MIN_OPENSM_INTERVAL_S = 10.0
MAX_OPENSM_INTERVAL_S = 320.0


class Trap144Backoff:
    """Each trap 144 restarts OpenSM's discovery, and it hands over only after a complete one."""

    def __init__(self) -> None:
        self._last_traps: dict[int, tuple[float, float]] = {}  # by the master's port: the time, and the next interval

    def try_acquire(self, master_port: int) -> bool:
        """Return whether a trap may be sent now. The backoff restarts after a period without requests."""
        now = get_loop_time()
        self._last_traps = {
            port: (sent_at, interval_s)
            for port, (sent_at, interval_s) in self._last_traps.items()
            if now < sent_at + interval_s + MIN_OPENSM_INTERVAL_S
        }
        sent_at, interval_s = self._last_traps.get(master_port, (now, 0.0))
        if now < sent_at + interval_s:
            return False
        self._last_traps[master_port] = now, compute_backoff(interval_s, MIN_OPENSM_INTERVAL_S, MAX_OPENSM_INTERVAL_S)
        return True


def build_trap_144(context: SmContext, master_port: int, agent: int, tid: int) -> bytes | None:
    """Return the packet, or None while the local port or `master_port` has no LID."""
    fabric = context.fabric
    local_port = context.fabric_state.local_port
    local_info = PortInfo(fabric.port_info[local_port])
    master_info = PortInfo(fabric.port_info[master_port])
    if not local_info.lid or not master_info.lid:
        return None
    details = NoticeDetails.pack(lid=local_info.lid, capability_mask=local_info.capability_mask)
    notice = Notice(details).replace(
        is_generic=1,
        type=NOTICE_TYPE_INFORMATIONAL,
        producer=NodeInfo(fabric.node_info[fabric.port_node[local_port]]).node_type,
        trap=Trap.PORT_CHANGED,
        issuer_lid=local_info.lid,
    )
    header = Header(agent=agent, lid=master_info.lid)
    trap = Smp.pack(
        base_version=1,
        mad_class=MadClass.LID_ROUTED,
        class_version=1,
        method=Method.TRAP,
        tid=tid & 0xFFFFFFFF,
        attribute=SmpAttribute.NOTICE,
        payload=int.from_bytes(notice),
    )
    return header.pack() + trap
