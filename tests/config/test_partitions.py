import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.config.error_codes import SUSPICIOUS_SETTING
from ibweave.config.options import Options
from ibweave.config.partitions import Member, Membership, Partition, Partitions, PortKeyword, parse_partitions
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import FileError
from ibweave.util.formatting import format_gid

SAMPLE = Path(__file__).parent / "samples/partitions.conf"
FABRIC = load_fabric("star 4")
SM_PORT, A, B, C = FABRIC.get_ca_ports().tolist()
SWITCH = int(FABRIC.first_port[FABRIC.switches[0]])
GUID = {port: hex(FABRIC.port_guid[port]) for port in (SM_PORT, A, B, C, SWITCH)}


def compute_pkeys(text, **options):
    memberships = parse_partitions(text, "p.conf", Options(**options)).compute_memberships(FABRIC, SM_PORT)
    return {port: set(memberships[port]) for port in GUID}


def test_default_is_full_membership_with_ipoib():
    assert {Partitions().compute_memberships(FABRIC, SM_PORT)[port] for port in GUID} == {frozenset({0xFFFF})}
    assert [format_gid(group.mgid) for group in Partitions().groups] == ["ff12:401b:ffff::ffff:ffff"]


def test_without_default_rule_only_sm_port_is_full_member():
    pkeys = compute_pkeys(f"blue=1 : {GUID[A]}=full;")
    assert (pkeys[SM_PORT], pkeys[A], pkeys[B]) == ({0xFFFF}, {0x7FFF, 0x8001}, {0x7FFF})


def test_sm_port_is_always_full_member_of_default_partition():
    assert compute_pkeys("Default=0x7fff : ALL=limited, SELF=limited;")[SM_PORT] == {0xFFFF}


def test_membership_both_requires_allow_both_pkeys():
    text = f"blue=1 : {GUID[A]}=both;"
    assert compute_pkeys(text)[A] == {0x7FFF, 0x8001}
    assert compute_pkeys(text, allow_both_pkeys=True)[A] == {0x7FFF, 0x8001, 0x0001}


def test_groups_inherit_settings_of_their_rule():
    groups = parse_partitions(SAMPLE.read_text(), SAMPLE).groups
    assert [(format_gid(group.mgid), group.pkey, group.qkey, group.mtu, group.rate, group.sl) for group in groups] == [
        ("ff12:401b:ffff::ffff:ffff", 0xFFFF, 0xB1B, 5, 7, 0),
        ("ff12:401b:ffff::1", 0xFFFF, 0xB1B, 5, 7, 0),
        ("ff12::77", 0xFFFF, 0xBEEF, 2, 7, 1),
        ("ff12:401b:8010::ffff:ffff", 0x8010, 0xB1B, 4, 3, 0),
        ("ff12:601b:8030::2", 0x8030, 0xB1B, 4, 3, 0),
    ]


def test_each_scope_creates_a_group():
    groups = parse_partitions("a=1 : mgid=ff12::1,scope=2,scope=5\n;", "p").groups
    assert [(format_gid(group.mgid), group.hop_limit) for group in groups] == [("ff12::1", 0), ("ff15::1", 255)]


def test_partition_sl_requires_qos():
    text = "a=1,ipoib,sl=3 : ALL;"
    off, on = parse_partitions(text, "p"), parse_partitions(text, "p", Options(qos=True))
    assert (off.sl_by_pkey[1], off.groups[0].sl, on.sl_by_pkey[1], on.groups[0].sl) == (0, 0, 3, 3)
    assert [(warning.code, "qos" in warning.text) for warning in off.warnings] == [(SUSPICIOUS_SETTING, True)]


def test_last_indx0_rule_determines_index_0():
    text = f"a=1,indx0 : ALL_CAS; b=2,indx0 : {GUID[A]}; a=1 : {GUID[B]};"
    index0_pkeys = parse_partitions(text, "p").compute_index0_pkeys(FABRIC, SM_PORT)
    assert [index0_pkeys[port] for port in (A, B, C, SWITCH)] == [2, 0x7FFF, 1, 0x7FFF]


def test_missing_pkeys_are_generated_and_reused_by_name():
    partitions = parse_partitions("a=1:; b:; b:; c:; 0x8009:; Default:;", "p")
    assert [rule.pkey for rule in partitions.rules] == [1, 2, 2, 3, 9, 0x7FFF]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("a : ALL=full;\nb=1 : SELF;", "p:2: .*0x0001.*'a'"),
        ("a=1 : 0x12=;", "p:1: ''.*membership"),
        ("a=1 : 0x12=fulll;", "'fulll'.*limited, full, both"),
        ("a=1 : A;", "'A'.*GUID"),
        ("a=0x10001 : ALL;", "'0x10001'.*0xffff"),
        ("a=1, ipob : ALL;", "'ipob'.*'ipoib'"),
        ("a=1, ipoib, mtu=4096 : ALL;", "4096.*mtu=5"),
        ("a=1 : 0x12\nb=2 : ALL;", "p:2: .*line 1.*semicolon"),
        ("Our partitions\nDefault : ALL;", "p:1: 'Our partitions'"),
        ("a=1 : mgid=fe80::1\n;", "'fe80::1'.*multicast"),
        ("a=1 : mgid=ff12:401b:8002::1\n;", "0x8002.*0x8001"),
        ("a=1 : mgid=ff12:401b::1,mtu=5\n;", "mtu=5.*rate=3,mtu=4"),
    ],
)
def test_parse_error_names_location_and_cause(text, pattern):
    with pytest.raises(FileError, match=pattern):
        parse_partitions(text, "p")


PORTS_BY_MEMBER = {
    "ALL": [*GUID],
    "ALL_CAS": [SM_PORT, A, B, C],
    "ALL_SWITCHES": [SWITCH],
    "SELF": [SM_PORT],
    "0x99": [],
}
PORTS_BY_MEMBER |= {guid: [port] for port, guid in GUID.items()}
FULL_OR_LIMITED_MEMBERS = st.lists(st.tuples(st.sampled_from(sorted(PORTS_BY_MEMBER)), st.booleans()), max_size=5)


@given(st.lists(st.tuples(st.sampled_from([1, 2, 0x7FFF]), FULL_OR_LIMITED_MEMBERS), min_size=1, max_size=6))
def test_last_rule_for_a_port_determines_membership(rules):
    full = {port: {0x7FFF: False} for port in GUID}
    text = ""
    for pkey, entries in rules:
        text += (
            f"p={pkey}:" + ",".join(f"{member}={'full' if is_full else 'limited'}" for member, is_full in entries) + ";"
        )
        for member, is_full in entries:
            for port in PORTS_BY_MEMBER[member]:
                full[port][pkey] = is_full
    full[SM_PORT][0x7FFF] = True
    assert compute_pkeys(text) == {
        port: {pkey | bit << 15 for pkey, bit in pkeys.items()} for port, pkeys in full.items()
    }


MEMBERS = st.lists(st.tuples(st.sampled_from(sorted(PORTS_BY_MEMBER)), st.sampled_from(Membership)), max_size=4)


@given(st.lists(st.tuples(st.sampled_from([1, 2, 0x7FFF]), MEMBERS, st.booleans()), max_size=6), st.booleans())
def test_pkeys_and_index_0_match_sequential_evaluation(rules, allow_both):
    expected_memberships = {port: {0x7FFF: Membership.LIMITED} for port in GUID}
    expected_index0 = dict.fromkeys(GUID, 0x7FFF)
    parsed = []
    for pkey, entries, index0 in rules:
        rule_members = tuple(
            Member(PortKeyword(member) if member in PortKeyword else int(member, 16), kind) for member, kind in entries
        )
        parsed.append(Partition("p", pkey, rule_members, index0=index0))
        for port, kind in [(port, kind) for member, kind in entries for port in PORTS_BY_MEMBER[member]]:
            expected_memberships[port][pkey] = kind
            if index0 or expected_index0[port] == pkey:
                expected_index0[port] = pkey if index0 else 0x7FFF
    if expected_memberships[SM_PORT][0x7FFF] is Membership.LIMITED:
        expected_memberships[SM_PORT][0x7FFF] = Membership.FULL
    bits = {"limited": [0], "full": [0x8000], "both": [0, 0x8000] if allow_both else [0x8000]}
    partitions = Partitions(tuple(parsed), allow_both=allow_both)
    memberships, index0_pkeys = (
        partitions.compute_memberships(FABRIC, SM_PORT),
        partitions.compute_index0_pkeys(FABRIC, SM_PORT),
    )
    for port, kinds in expected_memberships.items():
        assert memberships[port] == {pkey | bit for pkey, kind in kinds.items() for bit in bits[kind]}
        assert index0_pkeys[port] == expected_index0[port]


@pytest.mark.parametrize("allow_both", [False, True])
def test_opensm_programs_the_same_memberships(start_lab, allow_both):
    lab = start_lab(FABRIC)
    lab.start_opensm("-P", SAMPLE, *["-W"] * allow_both).wait_for_line("SUBNET UP")
    partitions = parse_partitions(SAMPLE.read_text(), SAMPLE, Options(allow_both_pkeys=allow_both))
    memberships, index0_pkeys = (
        partitions.compute_memberships(FABRIC, SM_PORT),
        partitions.compute_index0_pkeys(FABRIC, SM_PORT),
    )
    assert len({memberships[port] for port in GUID}) == len(GUID)
    lid_guid_pairs = re.findall(r"^\w+ +(\d+) +\d+ (0x\w+)", lab.run("ibnetdiscover", "-p").stdout, re.MULTILINE)
    lids = {hex(int(guid, 16)): lid for lid, guid in lid_guid_pairs}
    for port, guid in GUID.items():
        table = [int(key, 16) for key in re.findall(r"0x\w{4}", lab.run("smpquery", "pkeys", lids[guid]).stdout)]
        assert set(table) - {0} == memberships[port]
        assert allow_both or table[0] & 0x7FFF == index0_pkeys[port]  # under -W, OpenSM keeps index 0 for 0xffff alone
