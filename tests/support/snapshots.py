"""Builds a snapshot of a fabric without running an SM."""

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.per_port import PerPort
from ibweave.subnet.snapshot import Snapshot


def build_snapshot(fabric, routes=None, multicast=None, **options):
    return Snapshot(
        fabric=fabric,
        local_port=int(fabric.get_ca_ports()[0]),
        config=Configuration.from_options(**options),
        routes=routes,
        sm_infos={},
        pkeys=PerPort(fabric.port_count, (0xFFFF,)),
        sl_to_vl=PerPort(fabric.port_count, b""),
        vl_arbitration=PerPort(fabric.port_count, b""),
        mft_masks=np.zeros((0, len(fabric.switches), 1), np.uint16) if multicast is None else multicast,
    )
