"""Maps NodeInfo to node indexes, and reuses those of long-absent nodes so that GUID churn does not grow the arrays.

An index is reused only within one *kind* (node type and port count), so no other index moves. Reuse starts
once the node count of a kind exceeds its peak presence by a margin. A cluster that is powered off for
maintenance therefore keeps its indexes, and with them its LIDs and counters.
"""

from collections import Counter

import numpy as np

from ibweave.fabric.model import NONE, Fabric, pad_to_length
from ibweave.util.arrays import Floats, Ints, Mask, Rows
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import NodeInfo

MIN_ABSENCE_S = 600.0  # longer than a reboot, and than every timer that refers to a port by index
MIN_SPARE_PORTS = 2048  # per kind: 1,024 single-port HCAs, or 55 switches of 36 ports
SPARE_FRACTION = 0.25

_TYPE_SHIFT = 8  # in a kind, above the port count


def _get_kinds(node_info: Rows) -> Ints:
    return NodeInfo.node_type.get_column(node_info) << _TYPE_SHIFT | NodeInfo.port_count.get_column(node_info)


def _get_identities(node_info: Rows) -> list[tuple[int, int]]:
    return list(
        zip(NodeInfo.node_guid.get_uint64_column(node_info).tolist(), _get_kinds(node_info).tolist(), strict=True)
    )


class NodePool:
    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._nodes: dict[tuple[int, int], int] = {}  # by node GUID and kind
        self._last_seen: Floats = np.zeros(0)  # by node
        self._peak_counts: Counter[int] = Counter()  # by kind: the most nodes that were present at once
        self.retired_port_guids: set[int] = set()  # of replaced nodes, until the master releases their LIDs

    def record_presence(self) -> None:
        """Call it before clearing `Fabric.present` for any port."""
        fabric = self._fabric
        present = np.zeros(fabric.node_count, np.bool_)
        present[fabric.port_node[fabric.present]] = True
        self._last_seen[present] = get_loop_time()
        kinds, counts = np.unique(_get_kinds(fabric.node_info[present]), return_counts=True)
        self._peak_counts |= Counter(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))

    def fit_without_growth(self, node_info: Rows, pinned_ports: Ints) -> Mask:
        """Return whether each node in `node_info` is known, or its kind has an index to reuse."""
        self.record_presence()
        identities = _get_identities(node_info)
        reusable = {kind for _, kind in set(identities) if len(self._find_reusable_nodes(kind, pinned_ports))}
        return np.array([identity in self._nodes or identity[1] in reusable for identity in identities], np.bool_)

    def allocate_nodes(self, node_info: Rows, pinned_ports: Ints, at_limit: bool) -> tuple[Ints, Ints]:
        """Return the node index for each row of `node_info`, and the subset of those indexes that were reused.

        The nodes of `pinned_ports` are not replaced. With `at_limit`, no margin of absent nodes is kept.
        """
        identities = _get_identities(node_info)
        self._last_seen[[self._nodes[identity] for identity in identities if identity in self._nodes]] = get_loop_time()
        new_identities = {identity: row for row, identity in enumerate(identities) if identity not in self._nodes}
        reused = np.zeros(0, np.int64)
        if new_identities:
            new_info = node_info[list(new_identities.values())]
            nodes = self._select_replaced_nodes(_get_kinds(new_info), pinned_ports, at_limit)
            reused = nodes[nodes != NONE]
            is_appended = nodes == NONE
            if len(reused):
                self._replace_nodes(reused, new_info[~is_appended])
            if is_appended.any():
                nodes[is_appended] = self._fabric.add_nodes(new_info[is_appended])
            self._nodes.update(zip(new_identities, nodes.tolist(), strict=True))
            self._last_seen = pad_to_length(self._last_seen, self._fabric.node_count)
            self._last_seen[nodes] = get_loop_time()
        return np.array([self._nodes[identity] for identity in identities], np.int64), reused

    def _select_replaced_nodes(self, kinds: Ints, pinned_ports: Ints, at_limit: bool) -> Ints:
        """Return, for each new node of `kinds`, the index to reuse, or NONE to append one."""
        nodes = np.full(len(kinds), NONE)
        if not (self._last_seen < get_loop_time() - MIN_ABSENCE_S).any():
            return nodes
        self.record_presence()
        known_kinds = _get_kinds(self._fabric.node_info)
        for kind in np.unique(kinds).tolist():
            rows = np.flatnonzero(kinds == kind)
            peak = self._peak_counts[kind]
            spare = max(MIN_SPARE_PORTS // (kind % (1 << _TYPE_SHIFT) + 1), int(peak * SPARE_FRACTION))
            excess = len(rows) if at_limit else np.count_nonzero(known_kinds == kind) + len(rows) - peak - spare
            replaced = self._find_reusable_nodes(kind, pinned_ports)[: np.clip(excess, 0, len(rows))]
            nodes[rows[: len(replaced)]] = replaced
        return nodes

    def _find_reusable_nodes(self, kind: int, pinned_ports: Ints) -> Ints:
        """Return the reusable nodes of `kind`, longest absent first. Call `record_presence` first."""
        reusable = (_get_kinds(self._fabric.node_info) == kind) & (self._last_seen < get_loop_time() - MIN_ABSENCE_S)
        reusable[self._fabric.port_node[pinned_ports]] = False
        nodes = np.flatnonzero(reusable)
        return nodes[np.argsort(self._last_seen[nodes], kind="stable")]

    def _replace_nodes(self, nodes: Ints, node_info: Rows) -> None:
        fabric = self._fabric
        for identity in _get_identities(fabric.node_info[nodes]):
            del self._nodes[identity]
        self.retired_port_guids.update(filter(None, fabric.port_guid[fabric.get_node_ports(nodes)].tolist()))
        fabric.reassign_nodes(nodes, node_info)
