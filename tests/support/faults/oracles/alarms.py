"""The master's active alarms match the faults that are in effect."""

import bisect
from typing import NamedTuple

from tests.support.faults.oracles.durability import CONFLICT_CODE

LINK_DOWN_CODE = "IW201"
UNRESPONSIVE_CODE = "IW202"
FLAPPING_CODE = "IW209"
HOSTS_CUT_OFF_CODE = "IW224"
ROUTING_NOTICE_CODE = "IW301"
MISSING_COPY_CODE = "IW408"
IGNORED_CODES = (CONFLICT_CODE, FLAPPING_CODE, ROUTING_NOTICE_CODE)  # these describe past events, or an engine


class ExpectedAlarm(NamedTuple):
    code: str
    ports: set  # of (node GUID, port number), all of which the alarm must name
    earliest_time: float
    latest_time: float


def identify_ports(fabric, ports):
    return {(int(fabric.node_guid[fabric.port_node[port]]), int(fabric.port_number[port])) for port in ports}


async def find_alarm_error(client, status, expected, stopped_guids):
    """`expected` is an ExpectedAlarm, or None for an intact fabric. `stopped_guids` are of the SMs that are down."""
    alarms = [alarm for alarm in status["findings"] if alarm["code"] not in IGNORED_CODES]
    for guid in stopped_guids:
        alarm = next((each for each in alarms if each["code"] == MISSING_COPY_CODE and guid in each["text"]), None)
        if alarm is None:
            return f"missing alarm {MISSING_COPY_CODE} for the SM {guid}"
        alarms.remove(alarm)
    if expected:
        nodes = (await client.call("GET /v1/map")).body["nodes"]
        alarm = next((alarm for alarm in alarms if _matches(alarm, expected, nodes)), None)
        if alarm is None:
            return f"missing alarm {expected.code} for {sorted(expected.ports)}; got {[a['text'] for a in alarms]}"
        if not expected.earliest_time <= alarm["time"] <= expected.latest_time:
            return f"alarm {expected.code} has start time {alarm['time']:.3f}, expected {expected.earliest_time:.3f}"
        if status["healthy"]:
            return f"status is healthy in spite of alarm {expected.code}"
        alarms.remove(alarm)
    return "; ".join(f"false alarm {alarm['code']}: {alarm['text']}" for alarm in alarms)


def _matches(alarm, expected, nodes):
    return alarm["code"] == expected.code and expected.ports <= {_get_port(nodes, index) for index in alarm["ports"]}


def _get_port(nodes, index):
    node = bisect.bisect_right(nodes["first_port"], index) - 1
    return int(nodes["guid"][node], 16), index - nodes["first_port"][node]
