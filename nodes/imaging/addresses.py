"""The addresses of cameras: telling one, showing it without its password, and finding out why it does not open."""

from __future__ import annotations

import re
from urllib.parse import SplitResult, quote, urlsplit

_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443}
_ADDRESS = re.compile(rf"({'|'.join(_PORTS)})://", re.IGNORECASE)
# It reaches to the last @, since people do not escape the @ and / in their passwords.
_PASSWORD = re.compile(r"^(\w+://[^:/]*:).*@", re.DOTALL)
_SECRET_PARAMETER = re.compile(r"((?:pass|pwd|pas|token|secret|key|auth|sig)[a-z]*=)[^&]*", re.IGNORECASE)
_PATIENCE_SECONDS = 5.0


def is_address(name: str) -> bool:
    return _ADDRESS.match(name) is not None


def without_secrets(name: str) -> str:
    """Give a name that may be printed and stored. In an address, stars replace a password or a key."""
    if not re.match(r"\w+://", name):
        return name
    return _SECRET_PARAMETER.sub(r"\1***", _PASSWORD.sub(r"\1***@", name))


def why_unreachable(address: str) -> str:
    """Ask the address's server for it, and describe what goes wrong. OpenCV only says that it failed."""
    try:
        parts = urlsplit(address)
        if not parts.hostname:
            return "it names no host"
        status = _status_line(parts)
    except ValueError:  # Its message could hold a part of the password.
        return "its host or port cannot be read; in a password, write / as %2F, # as %23 and ? as %3F"
    except OSError as error:
        return error.strerror or str(error)
    found = re.match(rb"(?:HTTP|RTSP)/\S+ ((\d{3})[ A-Za-z]{0,40})", status)
    if found is None:
        return f"what answers there does not speak {parts.scheme.upper()}"
    if found[2] in (b"401", b"403"):
        return f"it answers {found[1].decode()}; check the user name, the password and the path"
    if found[2].startswith((b"4", b"5")):
        return f"it answers {found[1].decode()}"
    return "it answers, but with no video that can be decoded"


def _status_line(parts: SplitResult) -> bytes:
    """Make one request, with no user name or password, and give the start of the answer."""
    import socket
    import ssl

    host = parts.netloc.rpartition("@")[2]
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe="/?&=%:,;+")
    if parts.scheme.startswith("http"):
        request = f"GET {target} HTTP/1.0\r\nHost: {host}\r\n\r\n"
    else:
        request = f"DESCRIBE {parts.scheme}://{host}{target} RTSP/1.0\r\nCSeq: 1\r\n\r\n"
    connection = socket.create_connection((parts.hostname, parts.port or _PORTS[parts.scheme]), _PATIENCE_SECONDS)
    if parts.scheme.endswith("s"):
        connection = ssl.create_default_context().wrap_socket(connection, server_hostname=parts.hostname)
    with connection:
        connection.sendall(request.encode())
        return connection.recv(256)
