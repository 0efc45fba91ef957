"""The turn model: which link-to-link turns a route may take.

Every link has a rank, and a packet may only turn into a link of higher rank. The channel dependency
graph is then acyclic, which excludes both credit loops and forwarding loops. A model also has a
spanning tree within which every turn is allowed. That tree carries multicast, and guarantees that
every pair of switches has a route.
"""

from typing import NamedTuple

import numpy as np

from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.util.arrays import Ints, Mask

EXIT_RANK = 1 << 60  # the rank of a port that is not an ISL: every turn into it is allowed


class TurnModel(NamedTuple):
    rank: Ints  # by link; a failed link keeps its rank
    uplink: Ints  # by switch: the port to its parent in the spanning tree, or 0 at a root
    position: Ints | None  # by switch, from the root, if the ranks derive from a switch order

    def get_active_ranks(self, graph: SwitchGraph) -> Ints:
        return np.where(graph.is_linked, self.rank, EXIT_RANK)

    def get_tree_links(self, graph: SwitchGraph) -> Mask:
        """Return a link mask with both directions of each spanning tree link that exists in `graph`."""
        tree = np.zeros(graph.remote_switch.shape, np.bool_)
        tree[np.arange(len(self.uplink)), self.uplink] = True
        mask: Mask = graph.is_linked & (tree | graph.get_reverse_values(tree))
        return mask

    def get_tree_turns(self, graph: SwitchGraph) -> Mask:
        """Return the turns that multicast may take, by [switch, in port, out port]."""
        tree = self.get_tree_links(graph)
        mask: Mask = tree[:, :, None] & tree[:, None, :] & ~np.eye(tree.shape[1], dtype=np.bool_)
        return mask
