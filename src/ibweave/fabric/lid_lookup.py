"""Mapping of LIDs to end ports, including the LIDs of an LMC range."""

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints, concatenate_ranges

MAX_LIDS_PER_PORT = 128  # at LMC 7


def build_port_by_lid(ports: Ints, base_lids: Ints, lmcs: Ints) -> NDArray[np.int32]:
    """Return the element of `ports` that has each 16-bit LID, or NONE."""
    port_by_lid = np.full(1 << 16, NONE, np.int32)
    port_by_lid[concatenate_ranges(base_lids, 1 << lmcs)] = np.repeat(ports, 1 << lmcs)
    return port_by_lid


def find_port_by_lid(fabric: Fabric, lid: int) -> int | None:
    """Return the port whose LID range has `lid`. A present port is preferred, and then the highest base LID."""
    ports = np.flatnonzero((fabric.lid <= lid) & (fabric.lid > max(lid - MAX_LIDS_PER_PORT, 0)))
    ports = ports[lid < fabric.lid[ports] + (1 << fabric.lmc[ports])]
    matches: list[int] = ports.tolist()
    return max(matches, key=lambda port: (bool(fabric.present[port]), int(fabric.lid[port])), default=None)
