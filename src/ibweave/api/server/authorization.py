"""Authorises a request by the listener that accepted it and the credentials that it carries."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from ibweave.api.context import ApiError
from ibweave.api.credentials import Credentials, Permission

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class ListenerKind(Enum):
    UNIX_SOCKET = auto()  # access is controlled by the socket file's mode
    LOOPBACK = auto()
    NETWORK = auto()


def authorize_request(
    listener_kind: ListenerKind, headers: Mapping[str, str], credentials: Credentials, required_permission: Permission
) -> None:
    """Raise ApiError unless the request has `required_permission`.

    The response never challenges for Basic credentials, which a browser would cache and send automatically.
    """
    if listener_kind is ListenerKind.UNIX_SOCKET:
        return
    if _is_cross_site_request(headers):
        raise ApiError(HTTPStatus.FORBIDDEN, "Cross-site requests are not allowed", "Open the link from `ibweave page`")
    permission = credentials.get_permission(_extract_secret(headers.get("authorization", "")))
    allows_anonymous_read = listener_kind is ListenerKind.LOOPBACK and _is_local_request(headers)
    anonymous_permission = Permission.READ if allows_anonymous_read else Permission.NONE
    if max(permission, anonymous_permission) >= required_permission:
        return
    if permission is Permission.NONE:
        remedy = "Send the token from the SM's state directory, or open the link from `ibweave page`"
        raise ApiError(HTTPStatus.UNAUTHORIZED, "Valid credentials are required", remedy)
    raise ApiError(
        HTTPStatus.FORBIDDEN, "A page session token may not change the subnet", "Use the CLI or the API token"
    )


def _is_cross_site_request(headers: Mapping[str, str]) -> bool:
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _is_local_request(headers: Mapping[str, str]) -> bool:
    """Any other Host may be a name that resolves to loopback (DNS rebinding), and a proxy forwards for any client."""
    with suppress(ValueError):
        hostname = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        return not any(header in headers for header in _PROXY_HEADERS) and (
            hostname == "localhost" or ip_address(hostname).is_loopback
        )
    return False


def _extract_secret(authorization: str) -> str:
    """Return the bearer token, or the Basic password for any user name."""
    scheme, _, value = authorization.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(value).decode().partition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else ""
