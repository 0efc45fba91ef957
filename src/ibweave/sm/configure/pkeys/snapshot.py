"""Updates the P_Keys of the published snapshot, independently of routing, which may fail or take seconds."""

from dataclasses import replace

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.per_port import PerPort
from ibweave.sm.configure.pkeys.tables import PKeyTable
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Mask


def replace_pkeys(snapshot: Snapshot, config: Configuration, tables: PerPort[PKeyTable], present: Mask) -> Snapshot:
    """Return `snapshot` with `config` and the P_Key `tables`, or `snapshot` itself if neither differs.

    A port that is no longer `present` gets an empty table, because partition changes do not reach it.
    """
    if snapshot.config is config and snapshot.pkeys is tables:
        return snapshot
    port_count = snapshot.fabric.port_count
    pkeys = tables.copy()
    pkeys.ids = np.where(present[:port_count], pkeys.ids[:port_count], 0)
    if snapshot.config is config:
        published_ids = np.array([pkeys.intern_value(table) for table in snapshot.pkeys.values])[snapshot.pkeys.ids]
        if not (snapshot.fabric.present & (published_ids != pkeys.ids)).any():
            return snapshot
    return replace(snapshot, config=config, pkeys=pkeys)
