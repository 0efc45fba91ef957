"""Detects indexes that `Fabric.reassign_nodes` has reused for another node."""

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.util.arrays import Guids, Ints


class ReassignmentTracker:
    """Use one instance for each owner of per-port state that persists while a node is absent."""

    def __init__(self) -> None:
        self._node_guids: Guids = np.zeros(0, np.uint64)

    def take_ports(self, fabric: Fabric) -> Ints:
        """Return the ports whose node GUID in `fabric` has changed since the previous call."""
        previous, self._node_guids = self._node_guids, fabric.node_guid
        if previous is fabric.node_guid:
            return np.zeros(0, np.int64)
        count = min(len(previous), fabric.node_count)
        return fabric.get_node_ports(np.flatnonzero(previous[:count] != fabric.node_guid[:count]))
