"""A stand-in for Ray's Jobs API. It runs nothing, and plays back a job's course."""

import io
import json
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

TOKEN = "the-clusters-token"


def event(kind, value):
    return f"raycap-event {json.dumps({kind: value})}\n"


class Jobs(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token, self.version = TOKEN, "2.61.0"
        self.requests, self.packages, self.submitted = [], {}, {}
        self.course = [("RUNNING", None, event("accepted", True))]
        """The status, exit status and further log that each poll finds. None is a poll that fails."""
        self.state, self.log = ("PENDING", None), ""
        self.instead = None
        """The status, body and headers of every answer, for a server that is not Ray."""

    def files(self):
        (job,) = self.submitted.values()
        package = self.packages[job["runtime_env"]["working_dir"].removeprefix("gcs://")]
        with zipfile.ZipFile(io.BytesIO(package)) as zipped:
            return {name: zipped.read(name) for name in zipped.namelist()}

    def order(self):
        return json.loads(self.files()["order.json"])

    def details(self, job):
        status, code = self.state
        ends = {"status": status, "driver_exit_code": code, "start_time": 1_700_000_000_000}
        return self.submitted[job] | ends | {"message": f"Exit code {code}, last available logs: ..."}

    def answer(self, method, path, body):
        match method, path.strip("/").split("/")[1:]:
            case "GET", ["version"]:
                return 200, {"version": "4", "ray_version": self.version}
            case "PUT", ["packages", "gcs", name]:
                self.packages[name] = body
                return 200, {}
            case "POST", ["jobs"]:
                self.submitted[json.loads(body)["submission_id"]] = json.loads(body)
                return 200, {}
            case "GET", ["jobs"]:
                return 200, [
                    *map(self.details, self.submitted),
                    {"submission_id": "another", "metadata": None},
                ]
            case "GET", ["jobs", job] if job in self.submitted:
                if self.course:
                    if (step := self.course.pop(0)) is None:
                        return 502, {}
                    self.state, self.log = step[:2], self.log + step[2]
                return 200, self.details(job)
            case "GET", ["jobs", job, "logs"] if job in self.submitted:
                return 200, {"logs": self.log}
            case "POST", ["jobs", job, "stop"] if job in self.submitted:
                running = self.state[0] in ("PENDING", "RUNNING")
                self.course = [("RUNNING", None, ""), ("STOPPED", None, "")] if running else []
                return 200, {"stopped": running}
        return 404, {}


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given, headers = self.headers.get("Authorization"), {}
        server.requests.append((self.command, self.path, given, body))
        if server.instead:
            status, answer, headers = server.instead
        elif server.token and given != f"Bearer {server.token}":
            status, answer = 403 if given else 401, "no"
        else:
            status, answer = server.answer(self.command, self.path, body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST = serve

    def log_message(self, *_):
        pass


@contextmanager
def serving_jobs():
    with Jobs() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
