"""Error codes of the API server."""

from ibweave.events import ErrorCode, Severity

API_SOCKET_UNAVAILABLE = ErrorCode(
    701,
    Severity.WARNING,
    "API socket cannot be opened",
    "CLI commands cannot reach this SM. Set OSM_CACHE_DIR to a local directory, and restart.",
)
API_WITHOUT_TLS = ErrorCode(
    702,
    Severity.WARNING,
    "API listens on a non-loopback address without TLS",
    "The API token is sent in plain text. Add --tls-cert, or listen on loopback and use an SSH tunnel.",
)
