"""`tightrope serve` on loopback, as users start it."""

import http.client
import importlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from support.memory import high_water_mark

PROGRAM = Path(sys.executable).with_name("tightrope")


def need(module):
    if os.environ.get("TIGHTROPE_TEST_ALL"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Answer(response.status, response.headers, response.read())


class Server:
    def __init__(self, folder, *arguments, token=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed on exit)
        self._sockets = []
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        environment = os.environ | ({"TIGHTROPE_TOKEN": token} if token else {})
        command = [PROGRAM, "serve", *map(str, arguments), "--port", "0"]
        self.process = subprocess.Popen(command, cwd=folder, stderr=self._log, env=environment)
        eventually(lambda: "serving " in self.log or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        addresses = dict(re.findall(r"(http|grpc)://(\S+)", self.log))
        self.http, self.grpc = addresses["http"], addresses.get("grpc")

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def peak(self):
        return high_water_mark(self.process.pid)

    def call(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection(self.http, timeout=120)
        try:
            body = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, self._headers | (headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def connect(self):
        host, port = self.http.split(":")
        self._sockets.append(socket.create_connection((host, int(port)), timeout=120))
        return self._sockets[-1]

    def begin(self, path, body=b"", length=None):
        """A connection on which a request has been sent, or as much of one as `body` holds."""
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    def metric(self, series):
        found = re.search(rf"^{re.escape(series)} (\S+)$", self.call("/metrics").body.decode(), re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for(self, requests):
        eventually(lambda: self.metric("tightrope_requests_under_way") == requests)

    def disconnect(self):
        while self._sockets:
            self._sockets.pop().close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disconnect()
        self.process.kill()
        self.process.wait()
        with self._log:
            assert "Traceback" not in self.log, self.log
