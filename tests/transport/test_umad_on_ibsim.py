import json
import re
import sys

import pytest

from ibweave.transport.requests import NO_REPLY

PROBE = (sys.executable, "-m", "tests.transport.probe")


@pytest.fixture(scope="module")
def lab(start_module_lab):
    return start_module_lab("fattree2 4")


@pytest.mark.parametrize(("on_switch", "with_shim"), [(False, True), (False, False), (True, True)])
def test_smps_are_answered_and_is_sm_is_set(lab, on_switch, with_shim):
    host = lab.switches[0] if on_switch else lab.hosts[1]
    preload = lab.reference_tools.preload if with_shim else lab.reference_tools.preload.split(":")[1]
    results = json.loads(lab.run("env", f"LD_PRELOAD={preload}", *PROBE, host=host).stdout)
    neighbor_guid = re.search(r"^Guid:\.+(\w+)", lab.run("smpquery", "-D", "nodeinfo", "0,1", host=host).stdout, re.M)[
        1
    ]
    assert results == {
        "name": f"ibsim0 port {0 if on_switch else 1}",
        "answered": 1000,
        "neighbors": [int(neighbor_guid, 16)],
        "invalid_route_status": NO_REPLY,
        "is_sm": [False, True],
    }


def test_rmpp_table_from_opensm_is_received_completely(lab):
    lab.start_opensm().wait_for_line("SUBNET UP")
    descriptions = json.loads(lab.run(*PROBE, "table").stdout)["descriptions"]
    assert len(set(descriptions)) == len(lab.hosts) + len(lab.switches)
