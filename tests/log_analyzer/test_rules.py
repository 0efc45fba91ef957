"""Synthetic logs, in OpenSM's and Linux's formats, of versions and faults that ibsim cannot produce."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.fabric.source import load_fabric
from ibweave.log_analyzer.rules import RULES, RULES_BY_MESSAGE
from ibweave.log_analyzer.rules.devices import PORT_FLAPPED
from ibweave.log_analyzer.rules.mad_errors import FAILOVER
from tests.support.logs import TRANSFORMATIONS, analyze_text, get_problems, summarize_report


def format_log_lines(*messages, timestamp="Mar 04 09:15:02", thread="7F21A700", level="0x01"):
    return "".join(f"{timestamp} 000123 [{thread}] {level} -> {message}\n" for message in messages)


def format_trap(number, port_text="Port 7 "):
    return f"log_trap_info: Received Generic Notice type:1 num:{number} (Words) Producer:2 (Switch) from LID:31 {port_text}TID:0x09"  # noqa: E501


def format_timeout(route, tid, attribute=0x11, name="NodeInfo", **prefix):
    return format_log_lines(
        "log_send_error: ERR 5411: DR SMP Send completed with error (IB_TIMEOUT) -- dropping\n"
        f"\t\t\tMethod 0x1, Attr {attribute:#x}, TID {0xE00000000 + tid:#x}",
        f"Received SMP on a {route.count(',')} hop path: Initial path = {route}, Return path  = 0,0,0",
        f"sm_mad_ctrl_send_err_cb: ERR 3113: MAD completed in error (IB_TIMEOUT): SubnGet({name}), TID {tid:#x}",
        **prefix,
    )


def format_rejected_join(mgid):
    return format_log_lines(
        "mcmr_rcv_join_mgrp: ERR 1B11: method = SubnAdmSet, scope_state = 0x1, component mask = 0x0000000000010083, "
        f"expected comp mask = 0x00000000000130c7, MGID: {mgid} from port 0x0002c90300aa0011 (node12 HCA-1)"
    )


def format_smp_dump(method, tid):
    fields = {"mgmt_class": "0x81", "method": method, "status": "0x0", "trans_id": tid, "attr_id": "0x15 (PortInfo)"}
    return "SMP dump:\n" + "".join(f"\t\t\t\t{name:.<24}{value}\n" for name, value in fields.items())


UP = format_log_lines("SUBNET UP", timestamp="Mar 04 09:16:00", level="0x02")
KERNEL = "Mar  4 09:15:02 node12 kernel: [ 8841.002311] "

CASES = [
    (
        format_rejected_join("ff12:401b:8012::ffff:ffff"),
        "no-broadcast-group",
        "error",
        ['"node12 HCA-1"', "broadcast, P_Key 0x8012", "0x10083 (mgid, port_gid, pkey, join_state)"],
    ),
    (
        format_rejected_join("0xff12401bffff0000 : 0x00000000ffffffff"),
        "no-broadcast-group",
        "error",
        ["ff12:401b:ffff::ffff:ffff"],
    ),
    (format_rejected_join("ff12:401b:ffff::16"), "no-listener", "info", ["224.0.0.22"]),
    (format_rejected_join("ff12:601b:ffff::2"), "no-listener", "info", ["ff0x::2"]),
    (format_log_lines(format_trap(129)), "link-integrity", "warning", ["LID 31 port 7"]),
    (format_log_lines(format_trap(130)), "buffer-overrun", "warning", ["LID 31 port 7"]),
    (format_log_lines(*[format_trap(131)] * 12), "flow-control", "error", ["LID 31 port 7"]),
    (format_log_lines(format_trap(128, "")), "link-changed", "info", ["LID 31"]),
    (format_log_lines(*[format_trap(128, "")] * 9), "link-changed", "warning", ["flapping"]),
    (format_log_lines(format_trap(256, "")), "m-key-violation", "warning", ["M_Key", "LID 31"]),
    (
        format_log_lines(format_trap(144, ""), "osm_get_port_by_mad_addr: ERR 7504: Lid is out of range: 0"),
        "own-trap",
        "info",
        ["harmless"],
    ),
    (
        format_log_lines(
            "pi_rcv_process_endport: Port 0x2c90300aa0011 has unknown M_Key, protection level 1", level="0x02"
        ),
        "m-key",
        "error",
        ["0x0002c90300aa0011"],
    ),
    (
        format_log_lines(
            "log_rcv_cb_error: ERR 3111: Received MAD with error status = 0x1C\n"
            "\t\t\tSubnGetResp(SwitchInfo), attr_mod 0x0, TID 0x77\n\t\t\tInitial path: 0,1,9 Return path: 0,3,2"
        ),
        "refused",
        "warning",
        ["SwitchInfo", "invalid field", "0,1,9"],
    ),
    (
        format_log_lines(
            "log_rcv_cb_error: ERR 3111: Received MAD with error status = 0x1\n"
            "\t\t\tSubnGetResp(SMInfo), attr_mod 0x1, TID 0x78\n\t\t\tInitial path: 0,1,9 Return path: 0,3,2"
        ),
        "manager-busy",
        "info",
        ["handover", "0,1,9"],
    ),
    (
        format_log_lines(
            "umad_receiver: ERR 5409: send completed with error (method=0x1 attr=0x11 trans_id=0x500001a2b)",
            "umad_receiver: ERR 5411: DR SMP Hop Ptr: 0x0",
            "Received SMP on a 2 hop path:\n\t\t\t\tInitial path = [0][0][0]\n\t\t\t\tReturn path  = [0][0][0]",
            "__osm_sm_mad_ctrl_send_err_cb: ERR 3113: MAD completed in error (IB_TIMEOUT)",
            format_smp_dump("0x1 (SubnGet)", "0x1a2b") + "\n\t\t\t\tInitial path: [0][1][12]",
        ),
        "timeout",
        "error",
        ["NodeInfo Get", "route 0,1,18"],
    ),
    (
        format_log_lines(
            "umad_receiver: ERR 5410: Send completed with error(9) -- dropping\n"
            "\t\t\tClass 0x3, Method 0x92, Attr 0x35, TID 0x2000000aa, LID 212",
            "umad_receiver: ERR 5412: Failed to obtain request madw for timed out MAD "
            "(method=0x92 attr=0x35 tid=0x2000000aa) -- dropping",
        ),
        "unacknowledged-reply",
        "warning",
        ["PathRecord", "LID 212"],
    ),
    (format_timeout("0,1,22", 9, 0x20, "SMInfo") + UP, "silent-manager", "warning", ["0,1,22"]),
    (
        format_log_lines(
            "pr_rcv_get_path_parms: ERR 1F07: Dead end on path to LID 0x2A from switch for GUID 0x0002c90200aa0001"
        ),
        "dead-end",
        "warning",
        ["LID 42", "0x0002c90200aa0001"],
    ),
    (
        format_log_lines(
            "sa_mad_ctrl_process: Dropping MAD since the dispatcher is already overloaded with 9", level="0x02"
        ),
        "sa-overload",
        "warning",
        ["overloaded"],
    ),
    (
        format_log_lines(
            "osm_vendor_bind: ERR 5426: Unable to register class 129 version 1",
            "osm_sm_mad_ctrl_bind: ERR 3118: Vendor specific bind failed",
        ),
        "port-taken",
        "error",
        ["program"],
    ),
    (
        format_log_lines(
            "osm_si_rcv_process: ERR 3610: \n\t\t\t\tBad LinearFDBTop value = 0xFFFF on switch 0x2c90200aa0001"
        ),
        "bad-table-top",
        "warning",
        ["0xFFFF", "0x0002c90200aa0001"],
    ),
    (
        format_log_lines(
            'perfmgr_log_errors: ERR 5431: SymbolErrorCounter : 9 : node "leaf" (NodeGUID: 0x2c90200aa0001) : port 3'
        ),
        "error-counters",
        "warning",
        ["(0x0002c90200aa0001) port 3"],
    ),
    (
        format_log_lines(
            "perfmgr_query_counters: ERR 5410: Failed to issue ClassPortInfo query for node 0x2c90200aa0001"
        ),
        "unknown",
        "warning",
        ["Failed to issue ClassPortInfo"],
    ),
    ("Mar  4 09:15:02 sm1 OpenSM[811]: SM port is down\n", "own-port-down", "error", []),
    ("2025-03-04T09:15:02.1+01:00 sm1 kernel: opensm[811]: segfault at 8 ip 0000 error 4\n", "killed", "error", []),
    (
        KERNEL + "ib0.8012: multicast join failed for ff12:401b:8012:0000:0000:0000:ffff:ffff, status -22\n",
        "ipoib-no-broadcast",
        "error",
        ["ib0.8012 of node12", "-22 (invalid request)"],
    ),
    (
        "[Tue Mar  4 09:15:02 2025] ibp5s0: multicast join failed for ff12:401b:ffff::ffff:ffff, status -110\n",
        "ipoib-no-manager",
        "warning",
        ["ibp5s0"],
    ),
    (KERNEL + "ib0: transmit timeout: latency 2100 msecs\n", "ipoib-stalled", "error", ["ib0"]),
]


@pytest.mark.parametrize(("log", "rule", "severity", "expected_keywords"), CASES, ids=[case[1] for case in CASES])
def test_sample_matches_its_rule_in_every_log_format(log, rule, severity, expected_keywords):
    report = analyze_text(log)

    [finding] = [finding for finding in report.findings if finding.rule != "subnet-up"]
    assert (finding.rule, finding.severity) == (rule, severity)
    for keyword in expected_keywords:
        assert keyword in finding.summary + finding.cause
    for name, transform in TRANSFORMATIONS.items():
        assert summarize_report(analyze_text(transform(log))) == summarize_report(report), name


def test_every_message_has_unconditional_last_rule_and_caused_by_names_exist():
    names = {rule.name for rule in (*RULES, PORT_FLAPPED, FAILOVER)}
    assert len(names) == len(RULES) + 2
    assert all(rules[-1].condition(None) for rules in RULES_BY_MESSAGE.values())
    assert {name for rule in RULES for name in rule.caused_by.split()} <= names


def test_interleaved_threads_keep_their_own_routes():
    first_thread = format_timeout("0,1,3", 1, thread="AAAA").split("Mar")[1:]
    second_thread = format_timeout("0,1,4", 2, 0x20, "SMInfo", thread="BBBB").split("Mar")[1:]

    report = analyze_text("".join(f"Mar{a}Mar{b}" for a, b in zip(first_thread, second_thread, strict=True)))

    assert [(finding.rule, finding.count, *finding.places) for finding in report.findings] == [
        ("timeout", 1, "the port behind route 0,1,3"),
        ("silent-manager", 1, "the port behind route 0,1,4"),
    ]


def test_downstream_timeouts_are_grouped_only_if_simultaneous():
    log = (
        format_timeout("0,1,3", 1)
        + format_timeout("0,1,3,8", 2)
        + format_timeout("0,1,3,9", 3, timestamp="Mar 04 17:00:00")
    )

    first, later = get_problems(analyze_text(log))

    assert [*first.places, *first.follow_ons[0].places] == [
        f"the port behind route 0,1,3{suffix}" for suffix in ("", ",8")
    ]
    assert list(later.places) == ["the port behind route 0,1,3,9"]


def test_timeout_without_route_does_not_use_route_of_successful_smp():
    log = (
        "[1108000000:000001000][40AA0970] -> Received a SMP on a 3 hop path:\n"
        "\t\tInitial path = [0][1][4][A]\n\t\tReturn path  = [0][2][2][1]\n"
        + "[1108000001:000001000][41AA0970] -> umad_receiver: send completed with error(method=1 attr=15)\n"
        * 3
    )

    [finding] = get_problems(analyze_text(log))

    assert (finding.rule, finding.count, finding.settled, finding.places) == ("timeout-somewhere", 3, False, {})
    assert "PortInfo Get" in finding.summary
    assert all(keyword in finding.cause for keyword in ("3-hop", "(0,1,4,10)", "succeeded"))


@pytest.mark.parametrize(("reply_tid", "rule"), [("0x51", "send-failed-but-answered"), ("0x50", "send-failed")])
def test_failed_send_is_matched_with_response_by_tid(reply_tid, rule):
    log = format_log_lines(
        format_smp_dump("0x1 (SubnGet)", "0x51"), "osm_vendor_send: Send failed -5 (Success).", level=""
    )
    log += format_log_lines(format_smp_dump("0x81 (SubnGetResp)", reply_tid), thread="BBBB", level="")

    [finding] = get_problems(analyze_text(log))

    assert finding.rule == rule
    assert "-5" in finding.summary


def test_backtrace_reports_frame_below_signal_and_null_pointer():
    backtrace = """\
#0  0x00007f00aa001111 in handler (x=11) at stack.c:10
#1  <signal handler called>
#2  0x0000000000412345 in osm_physp_share_pkey (p_log=0x5000,
    p_physp_1=0x0, p_physp_2=0x6000) at osm_pkey.c:20
#3  0x0000000000423456 in pr_rcv_get_path_parms (sa=0x7000, context=0x0) at osm_sa_path_record.c:30
"""
    for transform in (str, TRANSFORMATIONS["mailed"], TRANSFORMATIONS["one-line"]):
        [finding] = analyze_text(transform(backtrace)).findings
        assert (finding.rule, finding.severity) == ("crash", "error")
        assert all(keyword in finding.summary for keyword in ("PathRecord", "osm_physp_share_pkey", "(p_physp_1)"))
        assert "p_physp_2" not in finding.summary
    assert not get_problems(
        analyze_text("#0  0x1 in pthread_cond_wait () from libc.so\n#1  0x2 in cl_event_wait_on ()\n")
    )
    assert not get_problems(analyze_text("#0  0x1 in raise () from libc.so\n#1  0x2 in some_other_program ()\n"))


def test_debug_output_is_reported_as_noise():
    pairs = "".join(
        f"{KERNEL}ib1: polled {n} completions\n{KERNEL}ib1: rearming timer, head = {n}\n" for n in range(20)
    )

    [finding] = analyze_text(pairs + KERNEL + "ib1: neighbour added\n" + KERNEL + "usb 1-1: device error\n").findings

    assert (finding.rule, finding.severity, finding.count, len(finding.evidence)) == ("noise", "info", 40, 2)
    assert all(keyword in finding.summary for keyword in ("Two", "one line", "no faults"))


def test_gap_between_masters_on_two_hosts_is_measured():
    log = """\
Mar  4 09:00:00 sm1 OpenSM[1]: Entering MASTER state
Mar  4 09:00:05 sm2 OpenSM[2]: Entering STANDBY state
Mar  4 09:10:00 sm1 OpenSM[1]: Exiting SM
Mar  4 09:10:40 sm2 OpenSM[2]: Entering DISCOVERING state
Mar  4 09:10:42 sm2 OpenSM[2]: Entering MASTER state
Mar  4 09:20:00 sm2 OpenSM[2]: SUBNET UP
Mar  4 09:30:00 sm2 OpenSM[3]: OpenSM 3.3.23
Mar  4 09:30:01 sm2 OpenSM[3]: Entering MASTER state
"""
    report = analyze_text(log)

    assert [(gap.start, gap.seconds) for gap in report.gaps] == [("Mar 04 09:10:00", 42), ("Mar 04 09:20:00", 601)]
    assert [(finding.rule, finding.count) for finding in get_problems(report)] == [("no-master", 1)]


def test_master_failure_is_one_incident_across_standby_takeover():
    standby, discovering = (
        format_log_lines(f"Entering {state} state", level="0x80") for state in ("STANDBY", "DISCOVERING")
    )
    log = (
        standby + format_timeout("0,1,3", 1, 0x20, "SMInfo") + discovering + format_timeout("0,1,3", 2, 0x20, "SMInfo")
    )

    [finding] = get_problems(analyze_text(log + format_log_lines("SUBNET UP", level="0x02")))

    assert [finding.rule, finding.follow_ons[0].rule] == ["master-silent", "silent-manager"]


def test_failed_handover_is_reported_as_gap():
    log = """\
Mar  4 09:00:00 sm2 OpenSM[2]: Entering MASTER state
Mar  4 09:10:00 sm1 OpenSM[1]: Entering DISCOVERING state
Mar  4 09:10:01 sm2 OpenSM[2]: Entering STANDBY state
Mar  4 09:10:01 sm1 OpenSM[1]: Entering STANDBY state
Mar  4 09:10:51 sm1 OpenSM[1]: Entering DISCOVERING state
Mar  4 09:10:51 sm1 OpenSM[1]: Entering MASTER state
"""
    assert [gap.seconds for gap in analyze_text(log).gaps] == [50]


def test_routes_are_not_resolved_if_topology_lacks_sm_port():
    log = format_log_lines("osm_opensm_bind: Setting IS_SM on port 0x00aa00aa00aa00aa", level="0x02") + format_timeout(
        "0,1,2", 1
    )

    report = analyze_text(log, load_fabric("fattree2 4"))

    assert list(report.findings[0].places) == ["the port behind route 0,1,2"]
    assert "0x00aa00aa00aa00aa" in report.notes[0]


ALL_SAMPLES = "".join(case[0] for case in CASES)


@given(
    st.lists(
        st.tuples(st.integers(0, len(ALL_SAMPLES)), st.integers(0, 40), st.text("0x9f:,[]{}->\n #\x1b", max_size=9))
    )
)
def test_corrupted_log_still_gives_printable_findings(edits):
    log = ALL_SAMPLES
    for start, length, replacement in edits:
        log = log[:start] + replacement + log[start + length :]

    for finding in analyze_text(log, load_fabric("fattree2 4")).findings:
        assert finding.count and finding.summary.isprintable()
