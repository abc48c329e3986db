"""Cameras on loopback. ffmpeg makes their H.264, at its own speed."""

import base64
import os
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

needs_ffmpeg = pytest.mark.skipif(
    not shutil.which("ffmpeg") and not os.environ.get("TIGHTROPE_TEST_ALL"), reason="ffmpeg is not installed"
)
_SDP = b"v=0\r\nc=IN IP4 127.0.0.1\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


def encoding(colour="gray", size="160x120", *options):
    source = ["-f", "lavfi", "-i", f"color={colour}:size={size}:rate=25"]
    codec = ["-c:v", "libx264", "-preset", "ultrafast", "-tune", "zerolatency", "-g", "5", "-threads", "1"]
    return ["ffmpeg", "-nostdin", "-v", "error", *options, *source, *codec]


def recording(colour, size, frames):
    """A short MPEG-TS stream."""
    command = [*encoding(colour, size), "-frames:v", str(frames), "-f", "mpegts", "-"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


@contextmanager
def _running(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


class _Client(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while request := self.rfile.readline().decode().split():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                if not self.answer(request[0], request[1], headers):
                    return

    def answer(self, method, target, headers):
        camera = self.server
        protocol, more = ("HTTP/1.0", "") if method == "GET" else ("RTSP/1.0", f"CSeq: {headers['cseq']}\r\n")

        def reply(status, fields="", body=b""):
            self.wfile.write(f"{protocol} {status}\r\n{more}{fields}\r\n".encode() + body)

        if camera.login and headers.get("authorization") != f"Basic {base64.b64encode(camera.login).decode()}":
            reply("401 Unauthorized", 'WWW-Authenticate: Basic realm="door"\r\nContent-Length: 0\r\n')
        elif "/stream" not in target:
            reply("404 Not Found", "Content-Length: 0\r\n")
        elif method == "GET":
            reply("200 OK")
            self.send_http()
        elif method == "PLAY":
            reply("200 OK", "Session: 1\r\n")
            self.send_rtp()
        elif method == "DESCRIBE":
            reply("200 OK", f"Content-Length: {len(_SDP)}\r\n", _SDP)
        else:
            reply("200 OK", "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n")
        return method not in ("GET", "PLAY")

    def send_http(self):
        camera = self.server
        while not camera.is_off:
            picture = camera.picture
            with _running([*encoding(*picture, "-re"), "-f", "mpegts", "-"]) as ffmpeg:
                self.relay(lambda picture=picture: camera.picture == picture and ffmpeg.stdout.read(188))

    def send_rtp(self):
        with socket.socket(type=socket.SOCK_DGRAM) as packets:
            packets.bind(("127.0.0.1", 0))
            port = packets.getsockname()[1]
            target = f"rtp://127.0.0.1:{port}?rtcpport={port}"
            with _running([*encoding(*self.server.picture, "-re"), "-f", "rtp", "-rtpflags", "skip_rtcp", target]):
                self.relay(lambda: b"$\0" + len(packet := packets.recv(2048)).to_bytes(2) + packet)

    def relay(self, read):
        camera, has_stalled = self.server, False
        while not camera.is_off and (data := read()):
            has_stalled |= camera.stall.acquire(blocking=False)
            if not has_stalled:
                self.wfile.write(data)


class Camera(socketserver.ThreadingTCPServer):
    """Serves /stream by HTTP and by RTSP, on one port. Releasing `stall` silences one connection for good.

    By HTTP, a new `picture` is sent at once, within the same connection.
    """

    allow_reuse_address = True

    def __init__(self, colour="gray", size="160x120", *, port=0, login=None):
        super().__init__(("127.0.0.1", port), _Client)
        self.picture, self.login, self.port = (colour, size), login, self.server_address[1]
        self.is_off, self.stall = False, threading.Semaphore(0)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.is_off = True
        self.shutdown()
        self.server_close()
