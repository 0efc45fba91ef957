"""Verification of the simulator with unmodified OpenSM and infiniband-diags."""

import re
import signal

import pytest

from ibweave.fabric.builder import Builder
from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.source import load_fabric
from lab.harness import IBWEAVE
from tests.support.fabrics import list_links

SERVER = [IBWEAVE, "sim"]
CHECK_PASSED = "Every port is Active"


def build_heterogeneous_fabric():
    builder = Builder()
    builder.add_ca("manager")
    builder.add_ca("storage", ports=2)
    builder.add_ca("old", device_id=0x1003)  # OpenSM queries a vendor attribute on this device ID
    builder.add_router("gateway")
    builder.add_switch("top", enhanced=True)
    builder.add_link("manager", "left", "4xHDR")
    builder.add_link("storage", "left", "4xFDR")
    builder.add_link("storage", "right", "2xNDR")
    builder.add_link("old", "right", "4xQDR")
    builder.add_link("gateway", "top")
    for leaf in ("left", "right", "left", "right"):
        builder.add_link(leaf, "top")
    return builder.build()


def get_opensm_errors(opensm):
    return [line for line in opensm.log.splitlines() if "ERR " in line and "qos-policy.conf" not in line]


@pytest.fixture(scope="module")
def managed_lab(start_module_lab):
    lab = start_module_lab(build_heterogeneous_fabric(), server=SERVER)
    opensm = lab.start_opensm("-Q", config="lmc 1")
    opensm.wait_for_line("SUBNET UP")
    return lab, opensm


def test_opensm_brings_up_fabric_without_errors(managed_lab):
    lab, opensm = managed_lab
    assert get_opensm_errors(opensm) == []
    assert CHECK_PASSED in lab.run_console_command("check")
    assert not lab.check_fabric().faults


@pytest.mark.parametrize("flags", [(), ("-f",)])
def test_ibnetdiscover_reads_the_topology_back(managed_lab, flags):
    text = managed_lab[0].run("ibnetdiscover", *flags).stdout
    assert list_links(parse_topology(text, "dump")) == list_links(build_heterogeneous_fabric())


def test_ibnetdiscover_ports_format_lists_same_links(managed_lab):
    discovered = parse_topology(managed_lab[0].run("ibnetdiscover", "-p").stdout, "dump")
    assert len(discovered.get_linked_ports()) == len(build_heterogeneous_fabric().get_linked_ports())
    assert sorted(discovered.port_guid[discovered.get_end_ports()]) == sorted(
        build_heterogeneous_fabric().port_guid[build_heterogeneous_fabric().get_end_ports()]
    )
    assert discovered.node_count == build_heterogeneous_fabric().node_count


def test_sa_is_reachable_by_lid_routing(managed_lab):
    assert "storage" in managed_lab[0].run("saquery", "-N", host="old").stdout


def test_perfquery_reads_and_clears_counters(managed_lab):
    lab = managed_lab[0]
    lid = re.search(r'"top".* lid (\d+) lmc', lab.run("ibnetdiscover").stdout)[1]
    lab.run_console_command("count top:2 symbol_errors 70000")
    assert re.search(r"SymbolErrorCounter:\.+65535\n", lab.run("perfquery", "-r", lid, "2").stdout)
    assert re.search(r"SymbolErrorCounter:\.+0\n", lab.run("perfquery", lid, "2").stdout)
    lab.run_console_command(f"count top:2 transmit_words {1 << 40}")
    extended_counters = lab.run("perfquery", "-x", lid, "2").stdout
    assert int(re.search(r"PortXmitData:\.+(\d+)", extended_counters)[1]) >> 20 == 1 << 20
    assert "PortXmitWait" not in extended_counters  # beyond the 224 bytes that libumad2sim delivers


def test_unknown_sim_host_is_rejected_with_suggestion(managed_lab):
    assert managed_lab[0].run("ibstat", host="storge", check=False).returncode != 0
    managed_lab[0].server.wait_for_line("storage")


def test_opensm_receives_traps_and_reroutes(start_lab):
    lab = start_lab("fattree2 4", server=SERVER)
    opensm = lab.start_opensm("-s", "0")
    opensm.wait_for_line("SUBNET UP")
    for command in ("unlink leaf1:3", "relink leaf1:3", "reboot spine1", "degrade host5"):
        lab.run_console_command(command)
        opensm.wait_for_line("SUBNET UP")
    opensm.wait_until(lambda: "unreachable" not in lab.run_console_command("check"), "a repair")
    assert "1xEDR" in lab.run("ibnetdiscover").stdout


def test_standby_opensm_takes_over_from_killed_master(start_lab):
    lab = start_lab("star 3", server=SERVER)
    config = "m_key 0x77\nm_key_protection_level 1\nsminfo_polling_timeout 300\npolling_retry_number 2"
    master = lab.start_opensm("-p", "9", config=config)
    master.wait_for_line("SUBNET UP")
    standby = lab.start_opensm("-p", "1", host="host1", config=config)
    standby.wait_for_line("Entering STANDBY")
    assert "priority 9 state 3" in lab.run("sminfo").stdout
    master.send_signal(signal.SIGKILL)
    standby.wait_for_line("SUBNET UP")
    assert "priority 1 state 3" in lab.run("sminfo").stdout
    standby.wait_until(lambda: "IsSM\n" not in lab.run("smpquery", "-D", "portinfo", "0,1,1").stdout, "IsSM to clear")


def test_opensm_manages_two_hosts_back_to_back(start_lab):
    lab = start_lab("pair", server=SERVER)
    lab.start_opensm().wait_for_line("SUBNET UP")
    assert CHECK_PASSED in lab.run_console_command("check")


def test_opensm_runs_on_a_switch(start_lab):
    lab = start_lab("line 3", server=SERVER)
    opensm = lab.start_opensm(host="sw1")
    opensm.wait_for_line("SUBNET UP")
    assert get_opensm_errors(opensm) == []
    assert CHECK_PASSED in lab.run_console_command("check")


def test_checks_and_reference_tools_both_find_credit_loop(start_lab):
    lab = start_lab("torus 5 1 1 1", server=SERVER)
    lab.start_opensm("-R", "minhop").wait_for_line("SUBNET UP")
    assert lab.check_fabric().credit_loop
    assert lab.run_console_command("check").startswith("credit loop through")


def test_ibsim_loads_generated_topology_file(start_lab):
    fabric = load_fabric("dragonfly 2 1 1 link=4xHDR")
    assert list_links(parse_topology(start_lab(fabric).run("ibnetdiscover").stdout, "dump")) == list_links(fabric)


def test_sa_table_of_one_record_is_not_padded(managed_lab):
    lid = re.search(r'"top".* lid (\d+) lmc', managed_lab[0].run("ibnetdiscover").stdout)[1]
    output = managed_lab[0].run("saquery", "-p", "--src-to-dst", f"{lid}:{lid}", host="old").stdout
    assert output.count("PathRecord dump") == 1
