"""Credentials and permissions for TCP clients.

The API *token* has every permission, and is never given to a browser. A browser gets a single-use *ticket* in a URL
fragment, and exchanges it for a *session* token. No credential is a cookie, so a browser never attaches one to a
cross-site request.
"""

import hashlib
import re
import secrets
import time
from enum import IntEnum
from pathlib import Path

from ibweave.util.errors import FileError
from ibweave.util.files import is_absent, read_text, replace_file

TICKET_LIFETIME_S = 3600.0
SESSION_LIFETIME_S = 12 * 3600.0
MAX_SECRET_COUNT = 256  # for tickets and for sessions, separately


class Permission(IntEnum):
    """Each permission includes the lower ones."""

    NONE = 0
    READ = 1
    SIMULATE = 2
    CHANGE = 3


class _ExpiringSecrets:
    """Secrets with a lifetime. Only digests are compared, so timing does not leak a secret."""

    def __init__(self, lifetime_s: float) -> None:
        self._lifetime_s = lifetime_s
        self._expiry_by_digest: dict[bytes, float] = {}

    def issue_secret(self) -> str:
        secret = secrets.token_urlsafe(18)
        self._expiry_by_digest[_compute_digest(secret)] = time.monotonic() + self._lifetime_s
        if len(self._expiry_by_digest) > MAX_SECRET_COUNT:
            del self._expiry_by_digest[next(iter(self._expiry_by_digest))]
        return secret

    def is_valid(self, secret: str) -> bool:
        return self._expiry_by_digest.get(_compute_digest(secret), 0) > time.monotonic()

    def consume_secret(self, secret: str) -> bool:
        return self._expiry_by_digest.pop(_compute_digest(secret), 0) > time.monotonic()


class Credentials:
    def __init__(self, token: str | None) -> None:
        self._token_digest = _compute_digest(token) if token else None
        self.tickets = _ExpiringSecrets(TICKET_LIFETIME_S)
        self.sessions = _ExpiringSecrets(SESSION_LIFETIME_S)

    def get_permission(self, secret: str) -> Permission:
        if _compute_digest(secret) == self._token_digest:
            return Permission.CHANGE
        return Permission.SIMULATE if self.sessions.is_valid(secret) else Permission.NONE


def read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not re.fullmatch(r"[!-~]{16,512}", token):
        remedy = "Write 16 to 512 printable ASCII characters with no spaces, e.g. from `openssl rand -hex 24`"
        raise FileError(path, None, "does not contain a valid token", remedy)
    return token


def read_or_create_token(path: Path) -> str:
    """Return the token in `path`, first creating the file with a random token if it is absent."""
    if is_absent(path):
        replace_file(path, f"{secrets.token_hex(24)}\n".encode(), 0o640)
    return read_token(path)


def _compute_digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
