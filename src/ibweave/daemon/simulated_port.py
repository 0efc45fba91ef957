"""The port for `ibweave run --sim` and `ibweave lab`."""

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.sim.host.umad import SimPort
from ibweave.sim.simulator import Simulator
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid

# Default flags. A simulation may read the site's opensm.conf, but must not write the real SM's files.
SIMULATION_FLAGS: dict[str, object] = {
    **dict.fromkeys(("log_file", "log_json_file", "pcap_file", "pidfile", "dump_files_dir", "sa_db_file")),
    "guid": 0,
    "daemon": False,
}


def open_simulated_port(fabric: Fabric, guid: int) -> tuple[Simulator, SimPort]:
    """Simulate `fabric`, and attach at port `guid`; if 0, at the port where the topology was captured."""
    ports = np.flatnonzero(fabric.present & (fabric.port_guid == guid))
    if guid and not len(ports):
        raise OperatorError(f"The simulated fabric has no port {format_guid(guid)}", "Leave out -g, or check the GUID")
    simulator = Simulator(fabric)
    return simulator, simulator.attach(int(ports[0]) if guid else None)
