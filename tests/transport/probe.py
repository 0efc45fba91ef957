"""Runs attached to ibsim: exercises the real umad port, and prints the results as JSON."""

import asyncio
import json
import logging
import sys

import numpy as np

from ibweave.events import EventLog
from ibweave.ipoib.sa_client import SaClient, SaQuery
from ibweave.transport.port import Registration
from ibweave.transport.request_window import RequestWindow, WindowLimits
from ibweave.transport.requests import Requests
from ibweave.transport.umad import open_local_port
from ibweave.wire.mad import PERMISSIVE_LID, MadClass, Method
from ibweave.wire.sa import NodeRecord, SaAttribute
from ibweave.wire.smp import Capability, NodeInfo, PortInfo, Smp, SmpAttribute
from ibweave.wire.umad import Header


async def main(query_sa):
    port = open_local_port(None, EventLog(logging.getLogger()), sys.exit)
    channel = port.open(Registration(MadClass.DIRECTED, 1), Registration(MadClass.LID_ROUTED, 1))
    window = RequestWindow(channel, WindowLimits(timeout_ms=5000))

    async def get_attribute(attribute, path=b"", repeat_count=1):
        packet = Header(channel.get_agent_id(MadClass.DIRECTED), lid=PERMISSIVE_LID).pack() + Smp.pack(
            base_version=1,
            mad_class=MadClass.DIRECTED,
            class_version=1,
            method=Method.GET,
            attribute=attribute,
            hop_count=len(path),
            dr_slid=PERMISSIVE_LID,
            dr_dlid=PERMISSIVE_LID,
            initial_path=int.from_bytes((b"\0" + path).ljust(64, b"\0")),
        )
        rows = np.tile(np.frombuffer(packet, np.uint8), (repeat_count, 1))
        return await window.exchange(Requests(np.arange(repeat_count), rows.__getitem__, Smp.payload.span))

    async def get_local_port_info():
        return PortInfo((await get_attribute(SmpAttribute.PORT_INFO)).data[0])

    results = {"name": port.name}
    if query_sa:
        response = await SaClient(port, (await get_local_port_info()).sm_lid).send_query(
            SaQuery(Method.GET_TABLE, SaAttribute.NODE)
        )
        results["descriptions"] = [
            record[NodeRecord.description.span].rstrip(b"\0").decode() for record in response.records
        ]
    else:
        replies = await get_attribute(SmpAttribute.NODE_INFO, b"\1", repeat_count=1000)
        results["answered"] = int(replies.ok.sum())
        results["neighbors"] = np.unique(NodeInfo.node_guid.get_uint64_column(replies.data)).tolist()
        results["invalid_route_status"] = int((await get_attribute(SmpAttribute.NODE_INFO, b"\1\x63")).status[0])
        results["is_sm"] = [bool((await get_local_port_info()).capability_mask & Capability.IS_SM)]
        port.advertise_sm()
        results["is_sm"].append(bool((await get_local_port_info()).capability_mask & Capability.IS_SM))
    port.close()
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main("table" in sys.argv))
