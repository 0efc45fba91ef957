"""The key-value calls of etcd's v3 API, through the JSON gateway that every member serves on its client port."""

import asyncio
import ssl
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx2

ATTEMPT_TIMEOUT_S = 2.0
REQUEST_TIMEOUT_S = 6.0  # outlasts a leader election at etcd's default timing
RETRY_DELAY_S = 0.1
PAGE_KEY_COUNT = 64
MAX_ERROR_LENGTH = 200

# A member without a leader then fails at once, and does not hold the request until its own timeout.
_REQUIRE_LEADER = {"Grpc-Metadata-hasleader": "true"}
_GRPC_OUT_OF_RANGE = 11

type Message = dict[str, Any]


class EtcdError(Exception):
    """The request failed on every endpoint. A write may have been committed nevertheless."""


class RevisionUnavailableError(EtcdError):
    """The requested revision has been compacted, or the cluster was restored to an earlier one."""


@dataclass(frozen=True)
class TransactionResult:
    is_committed: bool
    matched_key_count: int  # by the ranges of the failure branch


class EtcdClient:
    """Reads are linearizable. A failed request is repeated on the next endpoint, so each must be idempotent."""

    def __init__(self, endpoints: Sequence[str], tls_context: ssl.SSLContext | None = None) -> None:
        self._endpoints = tuple(endpoints)
        self._endpoint_index = 0
        self._scheme = "https" if tls_context else "http"
        verify = tls_context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # trust_env: a proxy that is set for the host's web traffic must not receive the configuration.
        self._http = httpx2.AsyncClient(verify=verify, headers=_REQUIRE_LEADER, timeout=None, trust_env=False)

    async def close(self) -> None:
        await self._http.aclose()

    async def get_value(self, key: str) -> tuple[bytes | None, int]:
        """Return the value of `key`, or None if it is absent, and the cluster's revision."""
        reply = await self._request("range", {"key": _encode(key)})
        return _decode_pairs(reply).get(key), int(reply["header"]["revision"])

    async def get_range(self, start: str, end: str, revision: int) -> dict[str, bytes]:
        """Return the keys in [start, end) as they were at `revision`, in order."""
        pairs: dict[str, bytes] = {}
        while True:
            query = {"key": _encode(start), "range_end": _encode(end), "revision": revision, "limit": PAGE_KEY_COUNT}
            reply = await self._request("range", query)
            pairs |= _decode_pairs(reply)
            if not reply.get("more"):
                return pairs
            start = next(reversed(pairs)) + "\0"

    async def run_transaction(
        self, condition: Message, success: Sequence[Message], failure: Sequence[Message] = ()
    ) -> TransactionResult:
        reply = await self._request("txn", {"compare": [condition], "success": success, "failure": failure})
        ranges = [response.get("response_range", {}) for response in reply.get("responses", ())]
        return TransactionResult(bool(reply.get("succeeded")), sum(int(each.get("count", 0)) for each in ranges))

    async def _request(self, method: str, body: Message) -> Message:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + REQUEST_TIMEOUT_S
        failures: dict[str, str] = {}
        while loop.time() < deadline or len(failures) < len(self._endpoints):
            endpoint = self._endpoints[self._endpoint_index]
            try:
                async with asyncio.timeout(ATTEMPT_TIMEOUT_S):
                    response = await self._http.post(f"{self._scheme}://{endpoint}/v3/kv/{method}", json=body)
                return _parse_response(response)
            except TimeoutError:
                failures[endpoint] = f"no reply within {ATTEMPT_TIMEOUT_S:g} s"
            except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
                failures[endpoint] = (str(error) or type(error).__name__)[:MAX_ERROR_LENGTH].strip()
            self._endpoint_index = (self._endpoint_index + 1) % len(self._endpoints)
            if len(failures) == len(self._endpoints):
                await asyncio.sleep(RETRY_DELAY_S)
        raise EtcdError("; ".join(f"{endpoint}: {failures[endpoint]}" for endpoint in dict.fromkeys(self._endpoints)))


def compare_value(key: str, expected: bytes | None) -> Message:
    """Return the condition that `key` has the `expected` value, or for None that it is absent."""
    if expected is None:
        return {"key": _encode(key), "target": "CREATE", "create_revision": 0}
    return {"key": _encode(key), "target": "VALUE", "value": b64encode(expected).decode()}


def put_value(key: str, value: bytes) -> Message:
    return {"request_put": {"key": _encode(key), "value": b64encode(value).decode()}}


def delete_range(start: str, end: str) -> Message:
    return {"request_delete_range": {"key": _encode(start), "range_end": _encode(end)}}


def count_key(key: str) -> Message:
    return {"request_range": {"key": _encode(key), "count_only": True}}


def _encode(key: str) -> str:
    return b64encode(key.encode()).decode()


def _decode_pairs(reply: Message) -> dict[str, bytes]:
    pairs = reply.get("kvs", ())
    return {b64decode(pair["key"]).decode(errors="replace"): b64decode(pair.get("value", "")) for pair in pairs}


def _parse_response(response: httpx2.Response) -> Message:
    is_json = response.headers.get("Content-Type") == "application/json"
    reply: Message = response.json() if is_json else {}
    match reply:
        case {"header": {"revision": str()}} if response.is_success:
            return reply
        case {"code": code, "message": message} if code == _GRPC_OUT_OF_RANGE:
            raise RevisionUnavailableError(message)
        case {"message": message}:
            raise ValueError(message)
    raise ValueError(f"HTTP {response.status_code} is not a reply of etcd's JSON gateway: {response.text}")
