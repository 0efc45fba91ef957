"""The desired PortInfo values of end ports that the configuration alone does not determine."""

import numpy as np

from ibweave.fabric.model import NONE, Fabric, pad_to_length
from ibweave.util.arrays import Ints


class EndPortSettings:
    """Persists across master epochs."""

    def __init__(self) -> None:
        self.force_client_reregister = False  # sa_db_file was not fully restored, which overrides no_clients_rereg
        self.routed_sm_sl: Ints = np.zeros(0, np.int64)  # by port, for multi-VL routing

    def get_sm_sl(self, fabric: Fabric, ports: Ints, default_sl: int) -> Ints:
        """Return the MasterSMSL of each of `ports`."""
        routed = pad_to_length(self.routed_sm_sl, fabric.port_count, NONE)[ports]
        return np.where(routed == NONE, default_sl, routed)
