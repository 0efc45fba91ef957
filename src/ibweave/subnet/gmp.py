"""General management packets (GMPs): LID-routed requests to QP1 agents, sent on data VLs."""

import numpy as np

from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.mad import GSI_Q_KEY
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER
from ibweave.wire.umad import LID, SL, Header


def build_gmp_packets(snapshot: Snapshot, agent: int, mad: bytes, end_ports: Ints) -> Rows:
    """Return one packet with `mad` for each of `end_ports`, in the default partition and on the SL of its route."""
    fabric = snapshot.fabric
    sm_pkeys = snapshot.pkeys[snapshot.local_port]
    default_pkey = DEFAULT_PKEY | FULL_MEMBER
    pkey_index = sm_pkeys.index(default_pkey) if default_pkey in sm_pkeys else 0
    header = Header(agent=agent, qpn=1, q_key=GSI_Q_KEY, pkey_index=pkey_index)
    packets: Rows = np.tile(np.frombuffer(header.pack() + mad, np.uint8), (len(end_ports), 1))
    packets[:, LID] = fabric.lid[end_ports].astype(">u2")[:, None].view(np.uint8)
    if snapshot.routes:
        packets[:, SL] = snapshot.routes.get_path_sl(fabric, np.full_like(end_ports, snapshot.local_port), end_ports)
    return packets
