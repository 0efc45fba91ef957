"""Calls one SM's API endpoints without HTTP, whose pacing depends on the wall clock."""

import inspect
import json
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

import msgspec

from ibweave.api.context import ApiContext
from ibweave.api.credentials import Credentials
from ibweave.api.endpoints import ENDPOINTS
from ibweave.api.routes.export import JSON_MEDIA_TYPE, StreamedBody
from ibweave.util.errors import OperatorError

ENDPOINT_BY_ROUTE = {f"{endpoint.method} {endpoint.path}": endpoint for endpoint in ENDPOINTS}


class Response(NamedTuple):
    status: int
    body: object  # decoded JSON, or text


class ApiClient:
    def __init__(self, service):
        self._station = ApiContext(service, Credentials(None), "http://127.0.0.1:8080/")

    async def call(self, route, **parameters):
        """`route` is a key of ENDPOINT_BY_ROUTE. Raises AssertionError where the server would answer 500."""
        endpoint = ENDPOINT_BY_ROUTE[route]
        arguments = [msgspec.convert(parameters, endpoint.request_type)] if endpoint.request_type else []
        try:
            result = endpoint.handler(self._station, *arguments)
            return Response(HTTPStatus.OK, _encode_and_decode(await result if inspect.isawaitable(result) else result))
        except OperatorError as error:
            return Response(getattr(error, "status", HTTPStatus.BAD_REQUEST), str(error))
        except Exception as error:
            raise AssertionError(f"{route} with {parameters} answers 500: {error!r}") from error

    async def get_status(self):
        return (await self.call("GET /v1/status", all=True)).body

    async def get_tenants(self):
        """Return {PKey: {port GUID: membership}} of the API's partitions, or None if this SM does not serve them."""
        status, body = await self.call("GET /ufmRest/resources/pkeys/")
        if status != HTTPStatus.OK:
            return None
        return {
            int(pkey, 16): {
                int(member["guid"], 16): member["membership"]
                for member in tenant["guids"]
                if member["membership"] != "withheld"  # such a port must not have the PKey
            }
            for pkey, tenant in body.items()
        }

    async def get_drains(self):
        return [drain["target"] for drain in (await self.get_status())["drains"]]


def _encode_and_decode(result):
    if isinstance(result, StreamedBody):
        text = b"".join(result.chunks).decode()
        return json.loads(text) if result.media_type == JSON_MEDIA_TYPE else text
    return json.loads(msgspec.json.encode(list(result) if isinstance(result, Iterator) else result))
