"""Mocks of Google Cloud Storage and Azure Blob Storage on loopback, for the real gcsfs and adlfs.

Each `env` gives its client credentials of its own, so that it looks for none at a cloud's metadata address.
"""

import base64
import hashlib
import json
import re
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "raycap"


class Blob(NamedTuple):
    content: bytes
    written: float

    @property
    def md5(self):
        return base64.b64encode(hashlib.md5(self.content).digest()).decode()

    @property
    def etag(self):
        return f"0x{int(self.written * 1e6):X}"


class Handler(BaseHTTPRequestHandler):
    """Hands every request to its server's `answer`, which gives the status, the body and the headers."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = urlsplit(self.path)
        self.route, self.query = parts.path, dict(parse_qsl(parts.query, keep_blank_values=True))
        status, body, headers = self.server.answer(self)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def handle(self):
        with suppress(ConnectionError):  # gcsfs drops the slower of two requests.
            super().handle()

    def log_message(self, *arguments):
        pass


class Loopback(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    @contextmanager
    def serving(self):
        with self:
            Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()


class _Store(Loopback):
    def __init__(self):
        super().__init__()
        self.blobs, self.blocks, self.lock = {}, {}, Lock()
        self.refusal = None
        """A status with which to answer everything."""

    def answer(self, request):
        with self.lock:
            return self.error(self.refusal, "Refused") if self.refusal else self.route(request)

    def listed(self, query):
        """The names of the objects, and of the folders."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = sorted(name for name in self.blobs if name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = {name[: name.index(delimiter, len(prefix)) + 1] for name in deeper}
        return [name for name in names if name not in deeper], sorted(folders)

    def ranged(self, blob, asked, headers):
        """As both services do, it refuses any range of an empty object."""
        if not asked:
            return 200, blob.content, headers
        start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", asked).groups()
        if not (part := blob.content[int(start) : int(last) + 1 if last else None]):
            return self.error(416, "InvalidRange")
        span = f"bytes {start}-{int(start) + len(part) - 1}/{len(blob.content)}"
        return 206, part, headers | {"Content-Range": span}


class Gcs(_Store):
    bucket = f"gs://{BUCKET}"

    @property
    def options(self):
        return {"gs": {"token": "anon", "endpoint_url": self.url}}

    @property
    def env(self):
        return {
            "FSSPEC_GS": json.dumps(self.options["gs"]),
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            # With it, gcsfs asks by gRPC what kind of bucket this is.
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }

    def error(self, status, why):
        return status, json.dumps({"error": {"code": status, "message": why}}).encode(), {}

    def described(self, name):
        blob = self.blobs[name]
        when = datetime.fromtimestamp(blob.written, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
        fields = {"size": str(len(blob.content)), "updated": when, "md5Hash": blob.md5, "etag": blob.etag}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, **fields}

    def route(self, request):
        _, is_object, name = map(unquote, request.route.partition(f"/b/{BUCKET}/o"))
        name = name.removeprefix("/")
        if not is_object:  # The role for a bucket's objects does not cover the bucket.
            return self.error(403, "Forbidden")
        if request.command == "POST":
            if request.query.get("uploadType") == "resumable":
                name = request.query["name"]
                if "upload_id" not in request.query:
                    self.blocks[name] = b""
                    return 200, b"", {"Location": f"{self.url}{request.path}&upload_id=1"}
                content = self.blocks[name] = self.blocks[name] + request.body
                if request.headers["Content-Range"].rpartition("/")[2] != str(len(content)):
                    return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
            else:
                parts = request.body.split(request.body.partition(b"\n")[0])[1:3]
                about, content = (part.partition(b"\n\n")[2][:-1] for part in parts)
                name = json.loads(about)["name"]
            if name in self.blobs and "ifGenerationMatch" in request.query:
                return self.error(412, "Precondition Failed")
            self.blobs[name] = Blob(content, time.time())
        elif not name:
            names, folders = self.listed(request.query)
            page = {"kind": "storage#objects", "items": list(map(self.described, names)), "prefixes": folders}
            return 200, json.dumps(page).encode(), {}
        elif name not in self.blobs:
            return self.error(404, "Not Found")
        elif request.command == "DELETE":
            del self.blobs[name]
            return 204, b"", {}
        elif request.query.get("alt") == "media":
            return self.ranged(self.blobs[name], request.headers["Range"], {})
        return 200, json.dumps(self.described(name)).encode(), {}


class Azure(_Store):
    bucket = f"az://{BUCKET}"

    def __init__(self):
        super().__init__()
        self.options = {}

    @property
    def env(self):
        key = base64.b64encode(b"made up").decode()
        account = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key}"
        return {"AZURE_STORAGE_CONNECTION_STRING": f"{account};BlobEndpoint={self.url}/test;"}

    def error(self, status, why):
        body = f"<Error><Code>{why}</Code><Message>{why}</Message></Error>".encode()
        return status, body, {"x-ms-error-code": why, "Content-Type": "application/xml"}

    def about(self, name):
        blob = self.blobs[name]
        return {"Last-Modified": formatdate(blob.written, usegmt=True), "Etag": blob.etag}

    def route(self, request):
        name, part = unquote(request.route).partition(f"/{BUCKET}/")[2], request.query.get("comp")
        if part == "list":
            return 200, self.listing(request.query).encode(), {"Content-Type": "application/xml"}
        if not name:
            return 200, b"", {}
        if request.command == "PUT":
            return self.put(request, name, part)
        if name not in self.blobs:
            return self.error(404, "BlobNotFound")
        if request.command == "DELETE":
            del self.blobs[name]
            return 202, b"", {}
        headers = self.about(name) | {"x-ms-blob-type": "BlockBlob", "Etag": f'"{self.blobs[name].etag}"'}
        return self.ranged(self.blobs[name], request.headers["x-ms-range"], headers)

    def put(self, request, name, part):
        if part == "block":
            self.blocks[name, request.query["blockid"]] = request.body
        elif name in self.blobs and request.headers["If-None-Match"] == "*":
            return self.error(409, "BlobAlreadyExists")
        elif part == "blocklist":
            keys = re.findall(r"<Latest>(.*?)</Latest>", request.body.decode())
            self.blobs[name] = Blob(b"".join(self.blocks.pop((name, key)) for key in keys), time.time())
        else:
            self.blobs[name] = Blob(request.body, time.time())
        return 201, b"", {}

    def listing(self, query):
        def entry(name):
            fields = self.about(name) | {"Content-Length": len(self.blobs[name].content)}
            about = "".join(f"<{field}>{value}</{field}>" for field, value in fields.items())
            about += "<BlobType>BlockBlob</BlobType>"
            return f"<Blob><Name>{escape(name)}</Name><Properties>{about}</Properties></Blob>"

        names, folders = self.listed(query)
        entries = [
            *map(entry, names),
            *(f"<BlobPrefix><Name>{escape(f)}</Name></BlobPrefix>" for f in folders),
        ]
        return (
            f'<EnumerationResults ServiceEndpoint="{self.url}/test" ContainerName="{BUCKET}">'
            f"<Blobs>{''.join(entries)}</Blobs><NextMarker/></EnumerationResults>"
        )
