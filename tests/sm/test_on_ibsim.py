"""The real command, through libibumad, verified by external tools."""

import signal

import pytest

from tests.support.ibsim import get_topology_text


@pytest.mark.parametrize("shape", ["pair", "fattree3 6 cut=0.05", "torus 4 3 3 1"])
def test_bring_up_has_no_faults(start_lab, shape):
    lab = start_lab(shape)
    sm = lab.start_ibweave()
    sm.wait_for_line("SUBNET UP")
    assert not lab.check_fabric().faults
    assert "rejects its" not in sm.log  # ibsim echoes every LFT and MFT block
    assert sm.stop() == 0


def test_nvidia_switches_that_ignore_vendor_attributes_come_up(start_lab):
    lab = start_lab(get_topology_text("fattree2 4").replace("devid=0x0", "devid=0xd2f0"))
    sm = lab.start_ibweave()
    sm.wait_for_line("SUBNET UP")
    sm.wait_for_line("IW251: .* 6 switches")
    assert not lab.check_fabric().faults


def test_link_failure_is_repaired_and_restored_link_is_reused(start_lab):
    lab = start_lab("fattree2 8")
    sm = lab.start_ibweave()
    sm.wait_for_line("SUBNET UP")
    lab.unlink("leaf3", 6)
    sm.wait_for_line('IW201: .*"leaf3"')
    sm.wait_for_line("SUBNET UP")
    assert not lab.check_fabric().faults
    lab.relink("leaf3", 6)
    sm.wait_for_line("Rerouted")
    assert not lab.check_fabric().faults


def test_once_exits_and_leaves_the_ports_active(start_lab):
    lab = start_lab("fattree2 4")
    sm = lab.start_ibweave("-o")
    sm.wait_for_line("Exiting SM")
    assert "SUBNET UP" in sm.log
    assert not lab.check_fabric().faults


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_the_standby_takes_over(start_lab, stop_signal):
    lab = start_lab("fattree2 6")
    master = lab.start_ibweave("-p", "5", host=lab.hosts[0])
    master.wait_for_line("SUBNET UP")
    standby = lab.start_ibweave(host=lab.hosts[7])
    standby.wait_for_line("Entering STANDBY")
    master.send_signal(stop_signal)
    standby.wait_for_line("SUBNET UP")
    assert standby.mad_counts.count_smps(0x19, True) == 0
    assert not lab.check_fabric().faults


def test_handover_to_opensm_and_back(start_lab):
    lab = start_lab("fattree2 6")
    first_ibweave = lab.start_ibweave("-p", "2", host=lab.hosts[0])
    first_ibweave.wait_for_line("SUBNET UP")
    opensm = lab.start_opensm("-p", "7", host=lab.hosts[7])
    first_ibweave.wait_for_line("Entering STANDBY")
    opensm.wait_for_line("SUBNET UP")

    second_ibweave = lab.start_ibweave("-p", "12", host=lab.hosts[12])
    second_ibweave.wait_for_line("SUBNET UP")
    assert "priority 12 state 3" in lab.run("sminfo", check=True).stdout
    second_ibweave.stop()
    opensm.wait_for_line("Entering MASTER")
    opensm.wait_for_line("SUBNET UP")
    assert not lab.check_fabric().faults
