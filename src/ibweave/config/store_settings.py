"""The syntax of the keys that select the run-time configuration store, and loading of its TLS files."""

import re
from pathlib import Path
lazy import ssl

from ibweave.config.diagnostics import quote_text
from ibweave.config.value_parsers import Syntax
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.files import read_text

EMBEDDED = "embedded"
ETCD_SCHEME = "etcd://"
ETCD_CLIENT_PORT = 2379
MAX_ENDPOINT_COUNT = 16
MAX_PEM_CHARACTERS = 4 << 20

_ENDPOINT = re.compile(r"(?:etcd://)?([a-z0-9_][a-z0-9_.-]{0,252}|\[[0-9a-f:.]{2,45}\])(?::([0-9]{1,5}))?/?")
_KEY_PREFIX = re.compile(r"[A-Za-z0-9_./-]{1,200}")


def parse_store(text: str) -> tuple[str, ...]:
    """Return the HOST:PORT of each etcd member, or none for the embedded store."""
    url = text.lower()
    if url == EMBEDDED:
        return ()
    # The message omits the text, which may contain a password.
    remedy = f"Write {EMBEDDED}, or {ETCD_SCHEME}HOST:PORT,HOST:PORT,... with store_ca_file for TLS"
    if not url.startswith(ETCD_SCHEME):
        raise OperatorError(f"the value is neither {EMBEDDED} nor an {ETCD_SCHEME} URL", remedy)
    parts = url.removeprefix(ETCD_SCHEME).split(",")
    if len(parts) > MAX_ENDPOINT_COUNT:
        raise OperatorError(f"the URL has {len(parts)} endpoints", f"Give at most {MAX_ENDPOINT_COUNT}")
    endpoints = []
    for position, part in enumerate(parts, 1):
        match = _ENDPOINT.fullmatch(part.strip())
        if not match or not 0 < (port := int(match[2] or ETCD_CLIENT_PORT)) <= 0xFFFF:
            raise OperatorError(f"endpoint {position} is not HOST:PORT with a port from 1 to 65535", remedy)
        endpoints.append(f"{match[1]}:{port}")
    return tuple(dict.fromkeys(endpoints))


def format_store(endpoints: tuple[str, ...]) -> str:
    return ETCD_SCHEME + ",".join(endpoints) if endpoints else EMBEDDED


def parse_key_prefix(text: str) -> str:
    prefix = text.rstrip("/")
    if not _KEY_PREFIX.fullmatch(prefix) or "log" in prefix.split("/")[1:]:
        remedy = "Write up to 200 letters, digits and ./_- with no part named log, such as /ibweave/rail1"
        raise OperatorError(f"{quote_text(text)} is not a key prefix", remedy)
    return prefix


def load_tls_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext | None:
    """Return the context that trusts only `ca_file`, or None if no file is given."""
    if key_file and not cert_file:
        raise FileError(key_file, None, "is a client key without a certificate", "Set store_cert_file")
    if not ca_file:
        if cert_file:
            raise FileError(cert_file, None, "is a client certificate, but TLS is off", "Set store_ca_file")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=read_text(ca_file, MAX_PEM_CHARACTERS).encode("ascii", "ignore").decode())
    except ssl.SSLError, ValueError:
        raise FileError(ca_file, None, "contains no CA certificate", "Give it in PEM format") from None
    if cert_file:
        for path in (cert_file, key_file or cert_file):
            read_text(path, MAX_PEM_CHARACTERS)  # OpenSSL's error would not say which file is unreadable
        try:
            context.load_cert_chain(cert_file, key_file, password="")  # without one, OpenSSL prompts on the terminal
        except OSError as error:
            cause = f"cannot be used with the key in {key_file or cert_file} ({error})"
            raise FileError(cert_file, None, cause, "Give a matching pair in PEM format, with no passphrase") from None
    return context


STORE = Syntax("URL", parse_store, format_store)
KEY_PREFIX = Syntax("PREFIX", parse_key_prefix)
