"""saquery gets the same records from ibweave as from OpenSM, except for the differences that the manual lists."""

import re
import sys

import pytest

from ibweave.wire.sa import SaCapability2

PARTITIONS = """
Default=0x7fff, ipoib: ALL=full;
storage=0x21, ipoib, sl=2, mtu=3: ALL_CAS=full;
"""
REGISTERED = ["MCMR", "-g", "SR", "IIR"]
DIFFERENT = ["CPI", "SMIR", "MFTR", "PKTR"]
QUERIES = ["NR", "PIR", "-s", "SWIR", "LR", "GIR", "SL2VL", "VLAR", "LFTR", "PR", *REGISTERED, *DIFFERENT]
GET_SET_NOTICE = 2
FIELD = re.compile(r"\s*([^.]+?):?\.{2,}(.*)")
CLIENT = """
import asyncio, logging
from ibweave.events import EventLog
from ibweave.ipoib.sa_client import SaClient, SaQuery, build_join_query
from ibweave.transport.umad import open_local_port
from ibweave.wire.mad import Method
from ibweave.wire.sa import InformInfo, SaAttribute, ServiceRecord

async def register_records():
    port = open_local_port(None, EventLog(logging.getLogger()), print)
    client, gid = SaClient(port, {sm_lid}), 0xFE80 << 112 | port.guid
    for query in (
        build_join_query(0xFF12_401B_FFFF << 80 | 0xFFFFFFFF, gid, 0xFFFF),
        SaQuery.from_fields(
            Method.SET, SaAttribute.SERVICE, ServiceRecord, service_id=7, gid=gid, pkey=0xFFFF, name=0x6162 << 496
        ),
        SaQuery.from_fields(
            Method.SET, SaAttribute.INFORM_INFO, InformInfo, first_lid=0xFFFF, is_generic=1, subscribe=1, trap=129
        ),
    ):
        assert (await client.send_query(query)).status == 0
    port.close()

asyncio.run(register_records())
"""


def parse_records(text):
    """Parse saquery output into one (name, value) list per record. A table row is a field with an empty name."""
    return [
        [
            (match[1], match[2].strip()) if (match := FIELD.match(line)) else ("", " ".join(line.split()))
            for line in lines
        ]
        for record in re.split(r"^\S.*dump:?\n", text, flags=re.M | re.I)
        if (lines := record.strip().splitlines())
    ]


def run_queries(lab, queries):
    return {
        query: parse_records(lab.run("saquery", *query.split(), *["--smkey", "1"] * (query != "-g")).stdout)
        for query in queries
    }


def register_and_query(lab, sm):
    sm.wait_for_line("SUBNET UP")
    sm_lid = re.search(r"sm lid (\d+)", lab.run("sminfo").stdout)[1]
    for host in lab.hosts[-2:]:  # on one leaf, so that both SMs compute the same multicast tree
        lab.run(sys.executable, "-c", CLIENT.format(sm_lid=sm_lid), host=host)
    sm.wait_until_idle(0.3)
    return run_queries(lab, QUERIES)


def restore_and_query(lab, sm):
    sm.wait_for_line("SUBNET UP")
    sm.wait_until(lambda: "ab" in lab.run("saquery", "SR").stdout)
    responses = run_queries(lab, REGISTERED)
    sm.stop()
    return responses


@pytest.fixture(scope="module")
def responses(start_module_lab, tmp_path_factory):
    """Run OpenSM and ibweave on the fabric in sequence, then start each from the other's SA dump."""
    lab = start_module_lab("fattree2 4")
    directory = tmp_path_factory.mktemp("sms")
    results = {}
    (directory / "partitions.conf").write_text(PARTITIONS)
    start_options = {"directory": directory, "config": "qos TRUE\nlmc 1\nsa_db_dump TRUE\nsweep_interval 1"}
    dump = directory / "opensm-sa.dump"
    for name, start in (("opensm", lab.start_opensm), ("ibweave", lab.start_ibweave)):
        sm = start(**start_options)
        results[name] = register_and_query(lab, sm)
        sm.wait_until(lambda: dump.exists() and dump.read_text().count("InformInfo Record") == 2)
        sm.stop()
        dump.rename(directory / f"{name}.dump")
    results["opensm restored"] = restore_and_query(
        lab, lab.start_opensm("-S", directory / "ibweave.dump", **start_options)
    )
    results["ibweave restored"] = restore_and_query(
        lab, lab.start_ibweave("-S", directory / "opensm.dump", **start_options)
    )
    return results


def normalize_records(response, query):
    """Sort the records and drop switches' LocalPortNum: OpenSM uses whichever equal-length route responds first."""
    switches = {dict(record)["LID"] for record in response["SWIR"]}
    normalized = []
    for record in response[query]:
        fields = dict(record)
        is_switch = fields.get("lid", fields.get("EndPortLid")) in switches
        normalized.append([field for field in record if not (is_switch and field[0] in ("port_num", "LocalPort"))])
    return sorted(normalized)


@pytest.mark.parametrize("query", [query for query in QUERIES if query not in DIFFERENT])
def test_records_match_opensm(responses, query):
    assert responses["ibweave"][query]
    assert normalize_records(responses["ibweave"], query) == normalize_records(responses["opensm"], query)


@pytest.mark.parametrize("query", REGISTERED)
def test_each_sm_restores_dump_of_the_other(responses, query):
    for name in ("opensm restored", "ibweave restored"):
        assert sorted(responses[name][query]) == sorted(responses["opensm"][query])


def diff_fields(responses, query):
    (expected,) = responses["opensm"][query]
    (actual,) = responses["ibweave"][query]
    return {name: (a, b) for (name, a), (_, b) in zip(expected, actual, strict=True) if a != b}


def test_only_implemented_capabilities_are_advertised(responses):
    results = {name: (int(a, 16), int(b, 16)) for name, (a, b) in diff_fields(responses, "CPI").items()}
    (expected, actual) = results.pop("Capability mask")
    (expected2, actual2) = results.pop("Capability mask 2", (0, 0))
    assert (expected & ~actual, actual & ~expected) == (GET_SET_NOTICE, 0)
    assert (expected2 ^ actual2) & ~SaCapability2.NDR == 0
    assert results == {}


def test_sm_info_records_differ_only_in_act_count(responses):
    assert diff_fields(responses, "SMIR").keys() <= {"ActCount"}


def test_mft_records_differ_only_in_empty_blocks(responses):
    expected, actual = (
        [
            record
            for record in responses[name]["MFTR"]
            if any(re.fullmatch(r"0xc... 0x(?!0000).*", v) for _, v in record)
        ]
        for name in ("opensm", "ibweave")
    )
    assert actual == expected != []


def test_pkey_table_records_differ_only_on_isls_and_in_block_number_byte_order(responses):
    links = [dict(record) for record in responses["opensm"]["LR"]]
    switches = {dict(record)["LID"] for record in responses["opensm"]["SWIR"]}
    isl_ports = {(link["FromLID"], link["FromPort"]) for link in links if {link["FromLID"], link["ToLID"]} <= switches}
    expected = [record for record in responses["opensm"]["PKTR"] if (record[0][1], record[1][1]) not in isl_ports]
    actual = [
        [*record[:2], ("Block", str(int(record[2][1]) >> 8)), *record[3:]] for record in responses["ibweave"]["PKTR"]
    ]
    assert sorted(actual) == sorted(expected)
