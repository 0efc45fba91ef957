"""OpenSM's conformance tests (osmtest), run against ibweave on ibsim."""

import pytest


@pytest.fixture(scope="module")
def lab(start_module_lab):
    lab = start_module_lab("fattree2 4", timeout_s=240)  # -M3 queries every MLID sequentially
    sm = lab.start_ibweave()
    sm.wait_for_line("SUBNET UP")
    lab.run("osmtest", "-f", "c")
    yield lab
    assert "IW100" not in sm.log


@pytest.mark.parametrize("flow", ["-f a", "-f q", "-f m -M3", "-f f -s2"])  # the other stress flows are too slow
def test_osmtest_passes(lab, flow):
    assert "PASS" in lab.run("osmtest", *flow.split()).stdout.splitlines()[-1]
