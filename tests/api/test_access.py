import json

from hypothesis import given
from hypothesis import strategies as st

from ibweave.api.credentials import Permission
from ibweave.api.endpoints import ENDPOINTS
from ibweave.api.server.authorization import ListenerKind
from ibweave.sim.clock import run_virtual
from tests.api.support import TOKEN, start_subnet_with_api
from tests.support.subnet import simulated

BEARER_HEADER = {"authorization": f"Bearer {TOKEN}"}
BODY_FIELDS = {"target": "spine0", "members": ["host1"], "port": "leaf0:3", "fault": "cut", "pkey": "0x10", "guids": []}
MUTATING_ENDPOINTS = [endpoint for endpoint in ENDPOINTS if endpoint.method != "GET" and endpoint.path != "/v1/session"]


async def get_response_status(api, endpoint, headers):
    fields = getattr(endpoint.request_type, "__struct_fields__", ())
    body = {name: value for name, value in BODY_FIELDS.items() if name in fields}
    path = endpoint.path.format(pkey="0x10", format="json", name="a")
    return (await api.send_request(endpoint.method, path, body=body, headers=headers)).status


@simulated
async def test_requests_without_credentials_change_nothing():
    subnet, api = await start_subnet_with_api(listener_kind=ListenerKind.LOOPBACK)
    set_count = subnet.count_sets()
    for authorization in (None, "Bearer ", "Bearer wrong", f"Bearer {TOKEN}x", "Basic !", "Basic Og==", TOKEN):
        headers = {"authorization": authorization} if authorization else {}
        assert {await get_response_status(api, endpoint, headers) for endpoint in MUTATING_ENDPOINTS} == {401}
    await subnet.wait_until_idle(2)
    assert subnet.count_sets() == set_count and not api.instance.service.runtime_config.store.entries
    assert (await api.get("/v1/status"))["healthy"]
    assert (await api.send_request("POST", "/v1/drain", body={"target": "spine0"}, headers=BEARER_HEADER)).json


@simulated
async def test_non_loopback_listener_requires_credentials_for_reads():
    _, api = await start_subnet_with_api(listener_kind=ListenerKind.NETWORK)
    assert {
        await get_response_status(api, endpoint, {})
        for endpoint in ENDPOINTS
        if endpoint.required_permission > Permission.NONE
    } == {401}
    assert (await api.send_request("GET", "/v1/status", headers=BEARER_HEADER)).json


@simulated
async def test_cross_site_proxied_and_rebound_requests_are_rejected():
    _, api = await start_subnet_with_api(listener_kind=ListenerKind.LOOPBACK)
    for headers, status in (
        ({"host": "localhost:9000"}, 200),  # through a tunnel
        ({"host": "[::1]:8080", "origin": "http://[::1]:8080"}, 200),
        ({"host": "rebound.example:8080", "sec-fetch-site": "same-origin"}, 401),
        ({"host": "localhost.example"}, 401),
        ({"host": "["}, 401),
        ({"x-forwarded-for": "192.0.2.1"}, 401),
        ({"origin": "http://site.example"} | BEARER_HEADER, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),  # another port of this host
    ):
        assert (await api.send_request("GET", "/v1/status", headers=headers)).status == status, headers


@simulated
async def test_ticket_is_single_use_and_its_session_changes_only_simulated_faults():
    subnet, api = await start_subnet_with_api(listener_kind=ListenerKind.NETWORK)
    ticket = api.api_context.create_page_link().partition("#ticket=")[2]
    assert (await api.send_request("GET", "/v1/status", headers={"authorization": f"Bearer {ticket}"})).status == 401
    session = {"authorization": f"Bearer {(await api.post('/v1/session', ticket=ticket)).json['token']}"}
    assert (await api.post("/v1/session", ticket=ticket)).status == 401
    status_by_path = {
        endpoint.path: await get_response_status(api, endpoint, session) for endpoint in MUTATING_ENDPOINTS
    }
    assert status_by_path.pop("/v1/sim/faults") == 200 and set(status_by_path.values()) == {403}
    assert subnet.sim.previous_peers
    api.instance.service.simulator = None
    assert (
        await api.send_request("POST", "/v1/sim/faults", body={"port": "1", "fault": "cut"}, headers=session)
    ).status == 404


@simulated
async def test_oversized_or_malformed_bodies_are_rejected():
    _, api = await start_subnet_with_api("pair")
    assert (await api.send_request("POST", "/v1/drain", body=b" " * (3 << 20))).status == 413
    assert (await api.send_request("POST", "/v1/session", body=b" " * 5000)).status == 413
    for body in (
        b"{",
        b"[]",
        b'{"target": 1}',
        b'{"target": "\xff"}',
        b'{"target":' + b"[" * 100_000,
        b'{"tagret": "1"}',
    ):
        assert (await api.send_request("POST", "/v1/drain", body=body)).status == 400


FIELD_VALUES = st.one_of(
    st.sampled_from(
        ["host1", "leaf0", "leaf0:0", "leaf0:3", "leaf0:9", "host1:2", "spine1", "3", "0", "0x10", "0x8000"]
    ),
    st.sampled_from(["0x0000000000000000", "0xffffffffffffffff", "cut", "mend", "slurm", "true", "nan", "-1", ""]),
    st.text(max_size=8),
)


@given(st.lists(st.tuples(st.sampled_from(ENDPOINTS), st.lists(FIELD_VALUES, min_size=2, max_size=2)), max_size=25))
def test_no_request_causes_an_internal_error(calls):
    async def run_requests():
        subnet, api = await start_subnet_with_api()
        for endpoint, values in calls:
            names = [name for name in getattr(endpoint.request_type, "__struct_fields__", ()) if name != "wait"]
            fields = dict(zip(names, values, strict=False))
            fields |= {name: [fields[name]] for name in ("members", "guids") if name in fields}
            path = endpoint.path.format(pkey="0x10", format=fields.get("format") or "dot", name="a")
            response = await api.send_request(endpoint.method, path, fields, fields)
            assert response.status == 200 or (
                response.status != 500 and json.loads(response.text)["error"].isprintable()
            )
        await subnet.wait_until_idle()

    run_virtual(run_requests())
