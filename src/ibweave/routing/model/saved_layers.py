"""The SLs of dfsssp, lash and nue, by switch GUID. Switches do not store them, and repairs make them irreproducible."""

import base64
import json
import zlib
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.model.result import RoutingResult
from ibweave.util.arrays import Guids, Ints, Rows
from ibweave.wire.smp import SL_COUNT

NO_LAYER = 255
_FORMAT = 1


class SavedLayers(NamedTuple):
    """Indexed by switch, in the order of `guids`."""

    guids: Guids
    sl: Rows  # by [switch, switch]; NO_LAYER if unknown
    position: Ints  # with `uplink`, the multicast tree, whose turns are part of layer 0
    uplink: Ints

    @classmethod
    def from_routes(cls, routes: RoutingResult) -> SavedLayers | None:
        """Return None unless `routes` are layered. Torus SLs follow from the coordinates."""
        assignment, tree = routes.vl_assignment, routes.multicast_tree
        if not (assignment and tree) or assignment.coordinates is not None or tree.position is None:
            return None
        switches = np.argsort(routes.graph.guid)
        switches = switches[routes.graph.component[switches] != NONE]
        sl = assignment.sl[np.ix_(switches, switches)]
        return cls(routes.graph.guid[switches], sl, tree.position[switches], tree.uplink[switches])

    @classmethod
    def parse_text(cls, text: str) -> SavedLayers:
        """Raises ValueError if `text` is not from `format_text`."""
        try:
            fields = json.loads(text)
            if fields["format"] != _FORMAT:
                raise ValueError(f"format {fields['format']} is unknown")
            guids, position, uplink = np.array(fields["switches"], np.uint64).T
            pair_count = len(guids) * (len(guids) - 1) // 2
            pairs = np.frombuffer(
                zlib.decompressobj().decompress(base64.b64decode(fields["sl"]), pair_count + 1), np.uint8
            )
        except (KeyError, TypeError, OverflowError, zlib.error) as error:
            raise ValueError(repr(error)) from None
        if len(pairs) != pair_count or (pairs >= SL_COUNT).any():
            raise ValueError(f"expected {pair_count} SLs below {SL_COUNT}")
        sl = np.zeros((len(guids),) * 2, np.uint8)
        sl[np.triu_indices(len(guids), 1)] = pairs
        return cls(
            guids, sl | sl.T, position.astype(np.uint32).astype(np.int64), uplink.astype(np.uint8).astype(np.int64)
        )

    def format_text(self) -> str:
        switches = list(zip(self.guids.tolist(), self.position.tolist(), self.uplink.tolist(), strict=True))
        pairs = zlib.compress(self.sl[np.triu_indices(len(self.guids), 1)].tobytes(), level=1)
        return json.dumps({"format": _FORMAT, "switches": switches, "sl": base64.b64encode(pairs).decode()})

    def reindex(self, guids: Guids) -> SavedLayers:
        """Return the layers of the switches `guids`. One that was not saved has NO_LAYER, and the last position."""
        index_by_guid = {guid: index for index, guid in enumerate(self.guids.tolist())}
        indexes = np.array([index_by_guid.get(guid, len(self.guids)) for guid in guids.tolist()], np.int64)
        sl = np.pad(self.sl, (0, 1), constant_values=NO_LAYER)[np.ix_(indexes, indexes)]
        position = np.append(self.position, self.position.max() + 1)[indexes]
        return SavedLayers(guids, sl, position, np.append(self.uplink, 0)[indexes])

    def count_sl_changes(self, previous: SavedLayers) -> int:
        previous_sl = previous.reindex(self.guids).sl
        return int(np.count_nonzero((previous_sl != self.sl) & (previous_sl != NO_LAYER))) // 2
