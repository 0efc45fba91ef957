"""An immutable view of the subnet's programmed state at one time, published by the SM."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ibweave.fabric.model import Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.wire.smp import SMInfo

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ibweave.config.configuration import Configuration
    from ibweave.routing.jobs.job import JobShare
    from ibweave.routing.model.result import RoutingResult


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Successive snapshots share their unchanged fields, so readers can validate caches with `is`."""

    fabric: Fabric
    local_port: int  # the end port that this SM runs on
    config: Configuration
    routes: RoutingResult | None  # None if the subnet has no switch
    sm_infos: Mapping[int, SMInfo]  # by end port, including this SM's

    # PKey table without trailing zeros, by end port and PKey-enforcing switch port.
    pkeys: PerPort[tuple[int, ...]]
    # SL2VL tables by output port: 8 bytes per input port from 0, or 8 bytes for all. Empty if never written.
    sl_to_vl: PerPort[bytes]
    # VLArbitrationTable by port: blocks 1 to 4, of 64 bytes each. Empty if never written.
    vl_arbitration: PerPort[bytes]
    # Port masks by [MLID - 0xC000, switch, position], up to the highest block in use.
    mft_masks: NDArray[np.uint16]
    # By job name. A job appears once its routes are in the switches.
    job_shares: Mapping[str, JobShare] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The LFTs stay writable, because Numba would compile every kernel a second time for read-only arrays.
        self.fabric.freeze_arrays()
        for array in (self.pkeys.ids, self.sl_to_vl.ids, self.vl_arbitration.ids, self.mft_masks):
            array.flags.writeable = False
