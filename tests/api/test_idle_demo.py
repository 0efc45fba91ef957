"""The README's demo, left idle for longer than a PerfMgr sweep interval before each fault."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from ibweave.api.endpoints import ENDPOINTS
from ibweave.api.routes.export import encode_json_array
from tests.api.support import start_subnet_with_api
from tests.support.subnet import simulated

ISL = "leaf0:3"
ACTIONS = {
    "cut": [("/v1/sim/faults", {"port": ISL, "fault": fault}) for fault in ("cut", "plug")],
    "drain": [(path, {"target": ISL}) for path in ("/v1/drain", "/v1/undrain")],
    **{
        fault: [("/v1/sim/faults", {"port": ISL, "fault": step}) for step in (fault, "mend")]
        for fault in ("degrade", "errors", "load")
    },
}
QUERIES = {"/v1/path": {"source": "host0", "destination": "host7"}}
PATH_PARAMETERS = {"format": "json", "pkey": "0x7fff"}


async def assert_get_endpoints_respond(api):
    for endpoint in ENDPOINTS:
        if endpoint.method == "GET" and "{" not in (path := endpoint.path.format_map(_KnownParameters())):
            response = await api.send_request("GET", path, QUERIES.get(path))
            assert response.status < 500, (path, response.text)


class _KnownParameters(dict):
    def __missing__(self, name):
        return PATH_PARAMETERS.get(name, "{}")


@pytest.mark.parametrize("action", ACTIONS)
@simulated
async def test_endpoints_respond_after_a_fault_that_follows_an_idle_perfmgr_sweep(action):
    subnet, api = await start_subnet_with_api()
    for path, body in ACTIONS[action]:
        await subnet.wait_until_idle(3 * subnet.master.service.perfmgr.sweep_time_s)
        assert (await api.post(path, **body)).status == 200
        await subnet.wait_until_idle(2)
        await assert_get_endpoints_respond(api)
        assert type(asyncio.get_running_loop().time()) is float
    status = await api.get("/v1/status")
    assert status["state"] == "master"
    if action in ("cut", "drain"):
        assert status["repairs"] == 2
        assert status["last_repair_ms"] > 0


@simulated
async def test_numpy_scalars_in_a_response_are_encoded_as_json_numbers():
    subnet, api = await start_subnet_with_api()
    publisher = subnet.master.status_publisher
    publisher.current = replace(publisher.current, repair_count=np.int64(3), last_repair_s=np.float64(0.25))
    status = await api.get("/v1/status")
    assert (status["repairs"], status["last_repair_ms"]) == (3, 250)
    assert "ibweave_last_repair_seconds 0.25\n" in await api.get_text("/metrics")


def test_streamed_arrays_encode_every_numpy_type():
    items = [np.uint64(2**64 - 1), np.float32(0.5), np.True_, np.str_("a"), np.arange(2), {np.int16(1): np.float64(2)}]
    assert json.loads(b"".join(encode_json_array(items))) == [2**64 - 1, 0.5, True, "a", [0, 1], {"1": 2}]
