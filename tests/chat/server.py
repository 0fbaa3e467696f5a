"""An OpenAI-compatible server on loopback, which answers as a test tells it to."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Lock, Thread
from typing import NamedTuple


class Raw(NamedTuple):
    status: int
    body: bytes = b"{}"
    headers: tuple = ()


class Call(NamedTuple):
    body: dict
    headers: dict
    path: str

    @property
    def prompt(self):
        content = self.body["messages"][0]["content"]
        return content if isinstance(content, str) else content[-1]["text"]

    @property
    def images(self):
        content = self.body["messages"][0]["content"]
        return [] if isinstance(content, str) else [part["image_url"]["url"] for part in content[:-1]]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = Call(body, {name.lower(): value for name, value in self.headers.items()}, self.path)
        with server.lock:
            server.calls.append(call)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        answer = server.answer(call)
        with server.lock:
            server.open -= 1
        if not isinstance(answer, Raw):
            answer = Raw(200, json.dumps({"choices": [{"message": {"content": answer}}]}).encode())
        with suppress(OSError):  # The client may have stopped waiting.
            self.send_response(answer.status)
            for name, value in (("Content-Length", len(answer.body)), *answer.headers):
                self.send_header(name, str(value))
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer.body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`answer` takes a `Call`, and returns the reply's text or a `Raw` response."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = lambda call: f"about {call.prompt}"
        self.calls, self.open, self.most_open = [], 0, 0
        self.lock, self.closing = Lock(), Event()


@contextmanager
def serving():
    with Server() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
