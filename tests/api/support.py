"""Calls the ASGI application directly, in virtual time; and runs CLI commands against a real SM process."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from click.testing import CliRunner

from ibweave.api.context import ApiContext
from ibweave.api.credentials import Credentials
from ibweave.api.server.application import create_application
from ibweave.api.server.authorization import ListenerKind
from ibweave.cli import main
from lab.process import Process
from tests.support.subnet import Subnet

TOKEN = "a-token-for-the-tests"
IBWEAVE = Path(sys.executable).with_name("ibweave")


class ApiResponse(NamedTuple):
    status: int
    text: str

    @property
    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.text)


class ApiFixture:
    def __init__(self, subnet, instance, listener_kind=ListenerKind.UNIX_SOCKET):
        instance.service.simulator = subnet.sim
        self.instance = instance
        self.api_context = ApiContext(instance.service, Credentials(TOKEN), "http://127.0.0.1:8080/")
        self.app = create_application(self.api_context, listener_kind)

    async def send_request(self, method, path, query=None, body=b"", headers=None):
        headers = {"host": "127.0.0.1:8080"} | (headers or {})
        scope = {
            "type": "http",
            "asgi": {"spec_version": "2.4"},
            "method": method,
            "path": path,
            "query_string": urlencode(query or {}).encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        sent_messages = []

        async def receive():
            return {"type": "http.request", "body": body if isinstance(body, bytes) else json.dumps(body).encode()}

        async def send(message):
            sent_messages.append(message)

        await self.app(scope, receive, send)
        assert not self.instance.internal_errors
        return ApiResponse(
            sent_messages[0]["status"], b"".join(message["body"] for message in sent_messages[1:]).decode()
        )

    async def get(self, path, **query):
        return (await self.send_request("GET", path, query)).json

    async def get_text(self, path):
        return (await self.send_request("GET", path)).text

    async def post(self, path, **body):
        return await self.send_request("POST", path, body=body)

    async def inject_fault(self, port, fault):
        assert (await self.post("/v1/sim/faults", port=port, fault=fault)).json


async def start_subnet_with_api(fabric="fattree2 4", listener_kind=ListenerKind.UNIX_SOCKET, **options):
    subnet = await Subnet.bring_up(fabric, **options)
    return subnet, ApiFixture(subnet, subnet.master, listener_kind)


def start_simulated_sm(directory, *flags, fabric="fattree2 4"):
    """`ibweave run --sim`, with `directory` as its OSM_CACHE_DIR."""
    (directory / "opensm.conf").write_text(f"partition_config_file {directory / 'partitions.conf'}\n")
    command = [IBWEAVE, "run", "--sim", fabric, "-F", directory / "opensm.conf", *flags]
    return Process(command, directory, os.environ | {"OSM_CACHE_DIR": str(directory)}, 60)


def run_command(directory, *arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), env={"OSM_CACHE_DIR": str(directory)})
