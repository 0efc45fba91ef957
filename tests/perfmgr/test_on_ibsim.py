import json
import re
import sys

PORT_COUNTERS = {
    "SymbolErrorCounter": ("symbol_errors", 0xFFFF),
    "LinkErrorRecoveryCounter": ("link_recoveries", 2),
    "LinkDownedCounter": ("link_downs", 3),
    "PortRcvErrors": ("receive_errors", 4),
    "PortRcvRemotePhysicalErrors": ("remote_physical_errors", 5),
    "PortRcvSwitchRelayErrors": ("relay_errors", 6),
    "PortXmitDiscards": ("transmit_discards", 7),
    "PortXmitConstraintErrors": ("transmit_constraint_errors", 8),
    "PortRcvConstraintErrors": ("receive_constraint_errors", 9),
    "LocalLinkIntegrityErrors": ("link_integrity_errors", 15),
    "ExcessiveBufferOverrunErrors": ("buffer_overruns", 11),
    "VL15Dropped": ("vl15_dropped", 12),
    "PortXmitWait": ("transmit_wait", 13),
}
PORT_COUNTERS_EXTENDED = {"PortXmitData": ("transmit_words", 1 << 40), "PortRcvPkts": ("receive_packets", 1 << 33)}


def test_totals_agree_with_perfquery(start_lab):
    lab = start_lab("fattree2 4")
    opensm = lab.start_opensm()
    opensm.wait_for_line("SUBNET UP")
    opensm.stop()
    for node in (lab.switches[0], lab.hosts[2]):
        for attribute, counters in (("PortCounters", PORT_COUNTERS), ("PortCountersExtended", PORT_COUNTERS_EXTENDED)):
            for spec_name, (_, value) in counters.items():
                lab.set_counter(node, 1, f"{attribute}.{spec_name}", value)

    def run_perfquery(address, *flags):
        output = lab.run("perfquery", *flags, *address.split()).stdout
        return {name: int(value) for name, value in re.findall(r"^(\w+):\.+(\d+)$", output, re.M)}

    probe = (sys.executable, "-m", "tests.perfmgr.probe", lab.topology, opensm.directory / "guid2lid")
    result = json.loads(lab.run(*probe).stdout)
    with_errors = {address: totals for address, totals in result["totals"].items() if totals["symbol_errors"]}
    assert len(with_errors) == len(result["alarms"]) == 2
    for text in result["alarms"]:
        assert "SymbolErrorCounter 65,535" in text and "LocalLinkIntegrityErrors 15" in text
    for address, totals in with_errors.items():
        basic, extended = run_perfquery(address), run_perfquery(address, "-x")
        for spec_name, (field_name, value) in PORT_COUNTERS.items():
            assert totals[field_name] == basic[spec_name] == value
        for spec_name, (field_name, value) in PORT_COUNTERS_EXTENDED.items():  # the queries themselves count as traffic
            assert value <= totals[field_name] <= extended[spec_name] < value + 10_000
