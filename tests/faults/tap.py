"""A relay in front of the S3 server. It counts writes, and holds a request so that a test can strike then."""

import re
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Lock, Thread
from urllib.parse import unquote, urlsplit


@dataclass
class Trap:
    """Lets `skip` matching requests pass, and holds all later ones until it is released."""

    pattern: str
    """Searched in `METHOD /bucket/key`."""
    skip: int
    arrives: float
    """The share of the first held request's body that the server gets in the end."""
    request: str = ""
    """The first that is held."""
    ports: list[int] = field(default_factory=list)
    """The client's port of each held request."""
    sprung: Event = field(default_factory=Event)
    released: Event = field(default_factory=Event)
    settled: Event = field(default_factory=Event)


class Tap(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.endpoint = urlsplit(endpoint).netloc, f"http://127.0.0.1:{self.server_port}"
        self.lock, self.trap, self.sent, self.stored = Lock(), None, [], []

    def writes(self, pattern, stored=False):
        """How often each matching file was sent, or was stored."""
        with self.lock:
            return Counter(
                path for path in (self.stored if stored else self.sent) if re.search(pattern, path)
            )

    @contextmanager
    def holding(self, pattern, skip, arrives=1.0):
        self.trap = trap = Trap(pattern, skip, arrives)
        try:
            yield trap
        finally:
            self.trap = None
            trap.released.set()
            if trap.sprung.is_set():
                trap.settled.wait(60)

    def handle_error(self, request, client_address):
        """Clients are killed all the time."""


@contextmanager
def tapping(endpoint):
    with Tap(endpoint) as tap:
        Thread(target=tap.serve_forever, daemon=True).start()
        try:
            yield tap
        finally:
            tap.shutdown()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        tap, size = self.server, int(self.headers.get("Content-Length", 0))
        body, path = self.rfile.read(size), unquote(urlsplit(self.path).path)
        if len(body) < size:
            raise ConnectionError
        request, held, first = f"{self.command} {path}", False, False
        with tap.lock:
            if self.command == "PUT":
                tap.sent.append(path)
            if (trap := tap.trap) and re.search(trap.pattern, request):
                held, first, trap.skip = trap.skip <= 0, trap.skip == 0, trap.skip - 1
                trap.ports += [self.client_address[1]] * held
        if first:
            trap.request = request
            trap.sprung.set()
        if held:
            trap.released.wait()
        try:
            response, content = self._forward(body, trap.arrives if first else 1.0)
            if self.command == "PUT" and response.status == 200:
                with tap.lock:
                    tap.stored.append(path)
        finally:
            if first:
                trap.settled.set()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        if response.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _forward(self, body, share):
        server = HTTPConnection(self.server.target, timeout=60)
        try:
            # The signature covers the Host header, so that passes as it is.
            server.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
            for name, value in self.headers.items():
                if name.lower() != "expect":
                    server.putheader(name, value)
            server.endheaders(body[: int(len(body) * share)])
            if share < 1:
                raise ConnectionError
            response = server.getresponse()
            return response, response.read()
        finally:
            with suppress(OSError):
                server.close()

    def log_message(self, *arguments):
        pass
