"""Runs OpenSM on ibsim with an injected fault, which the analyzer must identify from the log alone."""

import re

import pytest

from ibweave.fabric.source import load_fabric
from tests.support.logs import TRANSFORMATIONS, analyze_text, get_problems, summarize_report, wrap_characters

TOPOLOGY = "fattree2 4"
LFT_ATTRIBUTE_ID = 0x19


def bring_up_subnet(lab, *flags, **options):
    opensm = lab.start_opensm(*flags, **options)
    opensm.wait_for_line("SUBNET UP")
    return opensm


def format_link_ends(fabric, node, port_number):
    port = fabric.first_port[[fabric.format_node(n) for n in range(fabric.node_count)].index(node)] + port_number
    return fabric.format_port(port), fabric.format_port(fabric.peer[port])


def run_healthy(lab):
    opensm = bring_up_subnet(lab)
    lab.run("saquery", "-N")
    opensm.stop()
    return opensm


def run_verbose(lab):
    opensm = bring_up_subnet(lab, "-V")
    opensm.stop()
    return opensm


def drop_ca_mads(lab):
    lab.set_drop_rate("host5", 1)
    return bring_up_subnet(lab)


def drop_switch_mads(lab):
    lab.set_drop_rate("leaf3")
    return bring_up_subnet(lab)


def drop_lft_mads(lab):
    lab.set_drop_rate("leaf2", attribute=LFT_ATTRIBUTE_ID)
    opensm = lab.start_opensm()
    opensm.wait_for_line("Errors during initialization")
    return opensm


def unlink_ca(lab):
    opensm = bring_up_subnet(lab)
    lab.unlink("host5", 1)
    opensm.wait_for_line("SUBNET UP")
    return opensm


def flap_link(lab):
    opensm = bring_up_subnet(lab)
    for _ in range(3):
        lab.unlink("leaf2", 2)
        opensm.wait_for_line("Removed port")
        opensm.wait_for_line("SUBNET UP")
        lab.relink("leaf2", 2)
        opensm.wait_for_line("Discovered new port")
        opensm.wait_for_line("SUBNET UP")
    return opensm


def unlink_isl(lab):
    opensm = bring_up_subnet(lab)
    lab.unlink("leaf2", 4)  # neither switch's trap is routed over this link
    opensm.wait_until(lambda: opensm.log.count("Reporting Urgent Notice") >= 2, "two traps")
    return opensm


def set_duplicate_guid(lab):
    guid = int(lab.get_node_id("host1")[2:], 16)
    lab.run_console_command(f'Guid "{lab.get_node_id("host5")}" {guid:#x}')
    lab.run_console_command(f'Guid "{lab.get_node_id("host5")}"[1] {guid + 1:#x}')
    opensm = lab.start_opensm()
    opensm.wait_for_line("Paths are")
    return opensm


def run_ftree_with_missing_isl(lab):
    lab.unlink("leaf2", 4)
    return bring_up_subnet(lab, "-R", "ftree")


def bind_unknown_guid(lab):
    opensm = lab.start_opensm("-g", "0x0002c90300abcdef")
    opensm.wait_for_line("Exiting SM")
    return opensm


def unlink_sm_port(lab):
    lab.unlink("host0", 1)
    opensm = lab.start_opensm()
    opensm.wait_for_line("SM port is down")
    return opensm


def kill_master(lab):
    master = bring_up_subnet(lab, "-p", "5")
    standby = lab.start_opensm(host="host5", config="sminfo_polling_timeout 100\npolling_retry_number 2")
    standby.wait_for_line("STANDBY")
    master.kill()
    standby.wait_for_line("SUBNET UP")
    return standby


def kill_master_without_takeover(lab):
    master = bring_up_subnet(lab, "-p", "5")
    standby = lab.start_opensm(host="host5", config="sminfo_polling_timeout 50\npolling_retry_number 1000000")
    standby.wait_for_line("STANDBY")
    master.kill()
    standby.wait_until(lambda: standby.log.count("ERR 3120") > 5, "failed polls")
    return standby


def mismatch_sm_key(lab):
    bring_up_subnet(lab, "-p", "5")
    return bring_up_subnet(lab, "--smkey", "7", host="host5")


# By fault: the expected rule and severity, and one end of the link or the keywords expected in the summary.
FAULTS = {
    drop_ca_mads: ("timeout", "warning", ("host5", 1)),
    drop_switch_mads: ("timeout", "warning", '"leaf3"'),
    drop_lft_mads: ("write-unanswered", "error", ["LinearForwardingTable Set", 'at "leaf2"']),
    unlink_ca: ("port-lost", "warning", ("host5", 1)),
    flap_link: ("port-bounced", "warning", ("leaf2", 2)),
    unlink_isl: ("cable-changed", "warning", ("leaf2", 4)),
    set_duplicate_guid: ("duplicate-guid", "error", ("host5", 1)),
    run_ftree_with_missing_isl: ("engine-fallback", "warning", "(ftree)"),
    bind_unknown_guid: ("no-such-port", "error", "0x0002c90300abcdef"),
    unlink_sm_port: ("own-port-down", "error", "local port"),
    kill_master: ("failover", "warning", ("host0", 1)),
    kill_master_without_takeover: ("master-silent", "error", "never"),
    mismatch_sm_key: ("sm-key", "error", ("host0", 1)),
}


@pytest.fixture(scope="module")
def fabric():
    return load_fabric(TOPOLOGY)


def run_scenario(scenario, start_lab):
    opensm = scenario(start_lab(TOPOLOGY))
    opensm.kill()
    return opensm.log


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_injected_fault_is_the_only_problem_in_every_log_format(fault, start_lab, fabric):
    log = run_scenario(fault, start_lab)
    rule, severity, expected_location = FAULTS[fault]

    report = analyze_text(log, fabric)

    assert len(get_problems(report)) == 1, log
    [finding] = get_problems(report)
    assert (finding.rule, finding.severity) == (rule, severity)

    if isinstance(expected_location, tuple):
        keywords = format_link_ends(fabric, *expected_location)
    else:
        keywords = [expected_location] if isinstance(expected_location, str) else expected_location
    for expected_text in keywords:
        assert expected_text in finding.summary
    for name, transform in TRANSFORMATIONS.items():
        assert summarize_report(analyze_text(transform(log), fabric)) == summarize_report(report), name
    for width in range(43, 140, 7):
        assert summarize_report(analyze_text(wrap_characters(log, width), fabric)) == summarize_report(report), width
    assert analyze_text(log, fabric, block_size=200) == report


@pytest.mark.parametrize("scenario", [run_healthy, run_verbose])
def test_healthy_log_has_only_info_findings(scenario, start_lab):
    report = analyze_text(run_scenario(scenario, start_lab))

    assert [finding.rule for finding in report.findings] == ["subnet-up"]
    assert [change.state for change in report.timeline] == ["started", "discovering", "master", "subnet up", "stopped"]
    assert not report.gaps


@pytest.mark.parametrize("levels", [r"\1", ""], ids=["with levels", "without, as before 2007"])
def test_prefilter_does_not_change_findings(start_lab, fabric, levels):
    lab = start_lab(TOPOLOGY)
    lab.set_drop_rate("host5", 1)
    opensm = bring_up_subnet(lab, "-V")
    opensm.stop()
    log = re.sub(r"( 0x\w\w)(?= -> )", levels, opensm.log)
    irregular_log = log.replace(" -> ", "  -> ")

    filtered, unfiltered = analyze_text(log, fabric), analyze_text(irregular_log, fabric)

    assert [finding.rule for finding in get_problems(filtered)] == ["timeout"]
    assert (filtered.findings, filtered.records) == (unfiltered.findings, unfiltered.records)
    assert filtered.records == opensm.log.count(" -> ") > 5000


def test_back_to_back_hcas_with_duplicate_guid_are_reported_as_loopback(start_lab):
    lab = start_lab('Ca 1 "a"\n[1] "b"[1]\n\nCa 1 "b"\n[1] "a"[1]\n')
    for node in "ab":
        lab.run_console_command(f'Guid "{node}" 0x2c90300000100')
        lab.run_console_command(f'Guid "{node}"[1] 0x2c90300000101')
    opensm = lab.start_opensm("-v")
    opensm.wait_for_line("Errors on subnet")

    [finding] = [finding for finding in analyze_text(opensm.log).findings if finding.rule == "loopback"]

    assert (finding.severity, finding.count) == ("error", 1)
    assert "0x0002c90300000100 port 1" in finding.summary
