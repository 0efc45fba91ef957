"""The API client for an SM's Unix socket. It uses only `http.client` and `json`, to keep CLI start-up fast."""

import json
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ibweave.api.socket_path import connect_unix_socket
from ibweave.util.errors import OperatorError

READ_TIMEOUT_S = 30.0
CHANGE_TIMEOUT_S = 900.0  # covers a heavy sweep of the largest fabric


class ApiClient:
    def __init__(self, socket: Path, start_hint: str = "Start it with `ibweave run`") -> None:
        self.socket_path, self._start_hint = socket, start_hint

    def get(self, path: str, **query: object) -> Any:
        return json.loads(self.send_request("GET", path, query))

    def post(self, path: str, **body: object) -> Any:
        return json.loads(self.send_request("POST", path, body))

    def send_request(self, method: str, path: str, fields: dict[str, object], timeout_s: float | None = None) -> bytes:
        """Return the response body. Items of `fields` that are None are omitted."""
        fields = {name: value for name, value in fields.items() if value is not None}
        connection = HTTPConnection("localhost")
        try:
            connection.sock = connect_unix_socket(
                self.socket_path, timeout_s or (READ_TIMEOUT_S if method == "GET" else CHANGE_TIMEOUT_S)
            )
            if method == "POST":
                connection.request(method, path, json.dumps(fields), {"Content-Type": "application/json"})
            else:
                connection.request(method, f"{path}?{urlencode(fields, errors='replace')}")
            response = connection.getresponse()
            response_body = response.read()
        except PermissionError:
            raise OperatorError(
                f"Permission denied for {self.socket_path}", "Run as its owner or a group member"
            ) from None
        except FileNotFoundError, ConnectionRefusedError:
            raise OperatorError(f"No SM is running at {self.socket_path}", self._start_hint) from None
        except (OSError, HTTPException) as error:
            raise OperatorError(f"The SM at {self.socket_path} did not respond ({error})", "See its log") from None
        finally:
            connection.close()
        if response.status != HTTPStatus.OK:
            cause, _, remedy = json.loads(response_body)["error"].removesuffix(".").rpartition(". ")
            raise OperatorError(cause, remedy)
        return response_body
