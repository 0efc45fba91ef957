"""Given the same fabric and files, OpenSM and ibweave must configure the devices identically."""

import re
import shutil
import signal
from typing import NamedTuple

import pytest

from ibweave.wire.congestion import CongestionMad
from ibweave.wire.mad import MadClass
from ibweave.wire.smp import PortInfo, PortState, Smp, SmpAttribute, SwitchInfo
from lab.harness import IBWEAVE
from tests.opensm_compat import site_config

FABRIC = site_config.build_site_fabric()
IGNORED_BY_IBSIM = """m_key m_key_lease_s m_key_protection neighbor_mtu sm_sl subnet_timeout vl_high_limit
    vl_stall_count local_phy_errors overrun_errors"""

SWITCHES = ("leaf0", "leaf1", "spine0", "spine1")
INTENDED_DIFFERENCES = {  # as docs/from-opensm.md lists them; leaf1 has an enhanced port 0
    "pkeys": [],
    "sl_to_vl": [f"{switch}:0" for switch in SWITCHES],
    "arbitration": ["leaf1:0"],
    "port_info": [("leaf1:0", name) for name in ("operational_vls", "neighbor_mtu", "width_enabled")],
    "switch_info": [(switch, "multicast_top") for switch in SWITCHES],
}


class Outcome(NamedTuple):
    hardware: dict
    sets: list
    paths: dict


def query_paths(lab):
    """Return each PathRecord that host1, host4 and the SM's host get, by requester, P_Key, SLID and DLID."""
    results = {}
    for host in ("host0", "host1", "host4"):
        for pkey in ((), ("--pkey", "0x8010"), ("--pkey", "0x8020")):
            for text in lab.run("saquery", "PR", *pkey, host=host).stdout.split("PathRecord dump:")[1:]:
                record = dict(re.findall(r"(\w+)\.\.+(\S+)", text))
                results[host, pkey, record["slid"], record["dlid"]] = record
    return results


def run_both_sms(start_lab, config, server=None):
    """Each starts from power-on. ibweave gets OpenSM's guid2lid, so that LIDs can be compared."""
    results, guid2lid_path = [], None
    for name in ("opensm", "ibweave"):
        lab = start_lab(FABRIC, server=server)
        directory = site_config.write_config_files(lab.directory / name)
        if guid2lid_path:
            shutil.copy(guid2lid_path, directory)
        sm = site_config.start_sm(lab, name, directory, config)
        if name == "opensm":  # its first sweep sizes the QoS tables for a switch port's previous OperationalVLs
            sm.send_signal(signal.SIGHUP)
            sm.wait_for_line("SUBNET UP")
        sm.wait_until_idle(0.3)
        results.append(Outcome(site_config.read_device_state(lab), site_config.get_recorded_sets(sm), query_paths(lab)))
        sm.kill()
        guid2lid_path = directory / "guid2lid"
    return results


@pytest.fixture(scope="module")
def on_ibsim(start_module_lab):
    """With no congestion control, whose Sets ibsim mistakes for SMPs."""
    return run_both_sms(start_module_lab, site_config.CONFIG)


@pytest.fixture(scope="module")
def on_our_simulator(start_module_lab):
    """The simulator stores every field. No M_Key is set, because the probe sends none."""
    return run_both_sms(start_module_lab, site_config.CONFIG + site_config.CONGESTION + "m_key 0", [IBWEAVE, "sim"])


@pytest.fixture(params=["on_ibsim", "on_our_simulator"])
def outcomes(request):
    return request.getfixturevalue(request.param)


def decode_fields(layout, records):
    return {(port, name): value for port, data in records.items() for name, value in layout(data).items()}


def get_target_port(smp):
    """Return the target port of a directed-route PortInfo Set from host0."""
    node = FABRIC.port_node[FABRIC.origin]
    for number in smp.data[Smp.initial_path.span][1 : smp.hop_count + 1]:
        node = FABRIC.port_node[FABRIC.peer[FABRIC.first_port[node] + number]]
    return f"{FABRIC.format_node(node)}:{smp.modifier & 0xFF if FABRIC.switch_index[node] >= 0 else 0}"


def get_port_info_sets(sets):
    return [(get_target_port(smp), PortInfo(smp.data[Smp.payload.span])) for _, smp in sets if is_port_info(smp)]


def is_port_info(smp):
    return (smp.mad_class, smp.attribute) == (MadClass.DIRECTED, SmpAttribute.PORT_INFO)


def diff_results(opensm_values, ibweave_values, intended=()):
    assert opensm_values
    keys = (opensm_values | ibweave_values).keys() - set(intended)
    return {
        key: (opensm_values.get(key), ibweave_values.get(key))
        for key in keys
        if opensm_values.get(key) != ibweave_values.get(key)
    }


@pytest.mark.parametrize("table", ["pkeys", "sl_to_vl", "arbitration"])
def test_tables_match_opensm(outcomes, table):
    assert diff_results(*(outcome.hardware[table] for outcome in outcomes), INTENDED_DIFFERENCES[table]) == {}


@pytest.mark.parametrize(("topic", "layout"), [("port_info", PortInfo), ("switch_info", SwitchInfo)])
def test_settings_match_opensm(outcomes, topic, layout):
    device_state = (
        {port: bytes.fromhex(text) for port, text in outcome.hardware[topic].items()} for outcome in outcomes
    )
    assert (
        diff_results(*(decode_fields(layout, records) for records in device_state), INTENDED_DIFFERENCES[topic]) == {}
    )


def test_sets_of_fields_that_ibsim_ignores_match_opensm(on_ibsim):
    def get_sent_values(outcome):
        """The last value of each field that differed from what ibsim shows."""
        shown = {port: PortInfo(bytes.fromhex(text)) for port, text in outcome.hardware["port_info"].items()}
        return {
            (port, name): value
            for port, info in get_port_info_sets(outcome.sets)
            for name in IGNORED_BY_IBSIM.split()
            if (value := getattr(info, name)) not in (0, getattr(shown[port], name))
        }

    opensm_values, ibweave_values = map(get_sent_values, on_ibsim)
    assert {name for _, name in ibweave_values} >= {
        "m_key",
        "sm_sl",
        "vl_high_limit",
        "vl_stall_count",
        "subnet_timeout",
    }
    assert diff_results(opensm_values, ibweave_values, INTENDED_DIFFERENCES["port_info"]) == {}


def test_congestion_control_sets_match_opensm(on_our_simulator):
    def get_sent_values(outcome):
        mads = [(header.lid, CongestionMad(mad.data)) for header, mad in outcome.sets]
        return {
            (lid, mad.attribute, mad.modifier): (mad.class_version, mad.cc_key, mad.payload)
            for lid, mad in mads
            if mad.mad_class == MadClass.CONGESTION
        }

    assert diff_results(*map(get_sent_values, on_our_simulator)) == {}


def test_path_records_match_opensm(outcomes):
    def flatten_paths(outcome):
        return {(*key, name): value for key, record in outcome.paths.items() for name, value in record.items()}

    assert diff_results(*map(flatten_paths, outcomes)) == {}


def test_switching_between_opensm_and_ibweave_changes_no_lid_or_pkey(start_lab):
    lab = start_lab(FABRIC)
    directory, states = site_config.write_config_files(lab.directory / "cache"), []
    for name in ("opensm", "ibweave", "opensm"):
        sm = site_config.start_sm(lab, name, directory)
        sm.wait_until_idle(0.2)
        device_state = site_config.read_device_state(lab)
        infos = {port: PortInfo(bytes.fromhex(text)) for port, text in device_state["port_info"].items()}
        assert {info.state for info in infos.values()} == {PortState.ACTIVE}
        if states:
            assert not [
                port
                for port, info in get_port_info_sets(site_config.get_recorded_sets(sm))
                if info.state or info.physical_state
            ]
        assert sm.stop() == 0
        guid2lid_lines = sorted(filter(None, (directory / "guid2lid").read_text().splitlines()))
        states.append(
            ({port: (info.lid, info.lmc) for port, info in infos.items()}, device_state["pkeys"], guid2lid_lines)
        )
    assert states[0] == states[1] == states[2]
