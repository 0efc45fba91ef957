"""The result of LFT verification."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.model.switch_graph import get_link_ports
from ibweave.util.arrays import Ints, Rows

Turns = NDArray[np.uint16]  # by [switch, in port, out port]: the number of LIDs that take the turn


class VerificationResult(NamedTuple):
    turns: Turns
    dead_ends: Ints  # by LID: a switch from which it is not delivered, or NONE
    credit_loop: Ints  # the links of one credit loop in order, as rows of (switch, port_number)
    lfts: Rows  # the array that was verified

    @property
    def delivers_all_lids(self) -> bool:
        return bool((self.dead_ends == NONE).all())

    @property
    def is_valid(self) -> bool:
        return self.delivers_all_lids and not len(self.credit_loop)

    def format_errors(self, fabric: Fabric) -> str:
        """Describe the errors with node names. Return an empty string if there are none."""
        errors = []
        if len(lids := np.flatnonzero(self.dead_ends != NONE)):
            name = fabric.format_port(fabric.first_port[fabric.switches[self.dead_ends[lids[0]]]])
            errors.append(f"{name} has no route to LID {lids[0]} ({len(lids)} LIDs are unreachable)")
        if len(self.credit_loop):
            ports = get_link_ports(fabric, self.credit_loop[:, 0], self.credit_loop[:, 1])
            link_names = map(fabric.format_link, ports.tolist())
            errors.append(f"credit loop through {', then '.join(link_names)}")
        return "; ".join(errors)
