"""The routes, the queue and the batching, in front of a stand-in that says each file's content back."""

import asyncio
import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event
from unittest import mock

import pytest
import requests

import raycap
from raycap.engine.replicas import ReplicaDied
from raycap.records import Record
from raycap.serving.app import web_app
from raycap.serving.limits import Limits
from raycap.serving.serve import answering
from tests.corpus.saving import png


class Echo:
    def __init__(self):
        self.batches, self.open, self.deaths, self.replicas = [], Event(), 0, 1
        self.open.set()

    async def __call__(self, contents):
        files = [b"+".join(each.files) for each in contents]
        self.batches.append(files)
        await asyncio.to_thread(self.open.wait)
        if b"fatal" in files or self.deaths:
            self.deaths = max(0, self.deaths - 1)
            raise ReplicaDied
        return [
            Record(each.id, error="not an image")
            if file == b"bad"
            else Record(each.id, file[:20].decode() + "".join(each.text.values()))
            for each, file in zip(contents, files, strict=True)
        ]


@contextmanager
def server(token=None, placeholders=(), calls=1, **limits):
    model, limits = (
        Echo(),
        Limits(**{"replicas": 1, "batch_size": 8, "queue": 64, "max_upload_mb": 4} | limits),
    )
    app = web_app(model, lambda: model.replicas, limits, "127.0.0.1", token, placeholders, calls)
    with socket.create_server(("127.0.0.1", 0)) as listener, answering(app, listener):
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", model
        finally:
            model.open.set()


def send(url, *files, **options):
    parts = [("images", (f"scan{number}.png", file)) for number, file in enumerate(files)]
    return requests.post(f"{url}/predict", files=parts, timeout=60, **options)


def captions(answer):
    return [each["caption"] for each in answer.json()["predictions"]]


def await_queued(url, count):
    deadline = time.monotonic() + 60
    while requests.get(f"{url}/health").json()["queued"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_form_or_a_bare_body_is_answered_in_order_and_never_put_on_a_disk():
    with server() as (url, _), mock.patch("tempfile.SpooledTemporaryFile.rollover") as spilled:
        answer = send(url, b"one", b"2" * 2**21)
        assert captions(answer) == ["one", "2" * 20]
        assert [each["id"] for each in answer.json()["predictions"]] == ["scan0", "scan1"]
        assert captions(requests.post(f"{url}/predict", data=b"bare")) == ["bare"]
        (study,) = send(url, b"front", b"side", params={"study": "s1"}).json()["predictions"]
        assert (study["id"], study["caption"]) == ("s1", "front+side")
        assert not spilled.called


def test_a_replica_that_admits_calls_gets_each_at_once_until_it_holds_a_batch():
    with server(calls=4, batch_size=3) as (url, model), ThreadPoolExecutor(4) as pool:
        model.open.clear()
        pending = []
        for number in range(4):
            pending.append(pool.submit(send, url, b"%d" % number))
            await_queued(url, number + 1)
            while len(model.batches) < min(number + 1, 3):
                time.sleep(0.01)
        assert model.batches == [[b"0"], [b"1"], [b"2"]]
        model.open.set()
        assert [captions(each.result()) for each in pending] == [["0"], ["1"], ["2"], ["3"]]


def test_concurrent_requests_share_batches_and_a_bad_one_harms_no_other():
    files = [b"bad", b"fatal", *(b"%d" % number for number in range(14))]
    with server() as (url, model), ThreadPoolExecutor(len(files)) as pool:
        model.open.clear()
        model.deaths = 2
        pending = [pool.submit(send, url, file) for file in files]
        await_queued(url, len(files))
        model.open.set()
        bad, fatal, *sound = (each.result() for each in pending)
        assert list(map(captions, sound)) == [[file.decode()] for file in files[2:]]
        assert (bad.status_code, bad.json()["detail"]) == (422, "scan0 cannot be read: not an image.")
        assert fatal.status_code == 500
        assert max(map(len, model.batches)) == 8


def test_a_full_queue_answers_503_and_recovers():
    with server(queue=3) as (url, model), ThreadPoolExecutor(1) as pool:
        model.open.clear()
        first = pool.submit(send, url, b"a", b"b")
        await_queued(url, 2)
        refused = send(url, b"c", b"d")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        model.open.set()
        assert captions(first.result()) == ["a", "b"]
        assert captions(send(url, b"c", b"d", b"e")) == ["c", "d", "e"]
        assert "Too many files" in send(url, *[b"f"] * 4).json()["detail"]


def test_large_uploads_fill_the_queue_sooner_and_go_in_small_batches():
    with mock.patch.object(Limits, "queue_bytes", 5000), server(max_upload_mb=0.002) as (url, model):
        model.open.clear()
        with ThreadPoolExecutor(3) as pool:
            pending = [pool.submit(send, url, b"a" * 1200) for _ in range(3)]
            await_queued(url, 3)
            refused = send(url, b"b" * 1200)
            model.open.set()
        assert [each.result().status_code for each in pending] == [200] * 3 and refused.status_code == 503
        assert list(map(len, model.batches)) == [1] * 3


def test_what_is_too_large_or_no_upload_is_refused():
    with server(max_upload_mb=0.01) as (url, model):
        assert send(url, bytes(20_000)).status_code == 413
        assert requests.post(f"{url}/predict", data=iter([bytes(8_000)] * 3)).status_code == 413
        assert "holds no file" in requests.post(f"{url}/predict", files={"images": (None, "scan.png")}).text
        broken = {"Content-Type": "multipart/form-data; boundary=x"}
        assert requests.post(f"{url}/predict", data=b"no form", headers=broken).status_code == 400
        assert model.batches == []
        await_queued(url, 0)


def test_a_token_guards_predictions_and_without_one_only_loopbacks_names_are_answered():
    with server("open sesame") as (url, _):
        given = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer open sesame"}]
        assert [send(url, b"a", headers=each).status_code for each in given] == [401, 401, 200]
    with server() as (url, _):
        assert send(url, b"a", headers={"Host": "other.example"}).status_code == 400


def test_health_and_a_page_that_needs_no_internet():
    with server() as (url, model):
        assert requests.get(f"{url}/health").json() == {"status": "ok", "replicas": 1, "queued": 0}
        model.replicas = 0
        assert requests.get(f"{url}/health").status_code == 503
        page = requests.get(f"{url}/docs").text
        assert "swagger-ui" in page and "://" not in page
        described = requests.get(f"{url}/openapi.json").json()["paths"]["/predict"]["post"]
        assert "multipart/form-data" in described["requestBody"]["content"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a token. Set RAYCAP_TOKEN"),
        ({"host": ""}, "needs a token"),
        ({"replicas": 0}, "replicas: Input should be greater"),
        ({}, "is not a finished run"),
    ],
)
def test_a_server_that_should_not_start_is_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.delenv("RAYCAP_TOKEN", raising=False)
    with pytest.raises(raycap.InputError, match=message):
        raycap.serve(tmp_path, **options)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "raycap.serving.app", None)
    with pytest.raises(raycap.InputError, match=r"Install raycap\[serve\]"):
        raycap.serve(tmp_path)


def test_a_port_in_use_is_told(trained):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(raycap.InputError, match="in use"):
        raycap.serve(trained[0], port=taken.getsockname()[1])


def form_of(*files):
    request = requests.Request(
        "POST", "http://localhost", files=[("images", each) for each in files]
    ).prepare()
    return request.body, {"Content-Type": request.headers["Content-Type"]}


def test_a_form_that_is_cut_off_anywhere_is_refused():
    body, headers = form_of(("a.png", b"front"), ("b.png", b"side"))
    with server() as (url, model), requests.Session() as client:
        for end in range(1, len(body) - 2, 3):
            for data in (body[:end], iter([body[:end]])):
                assert client.post(f"{url}/predict", data=data, headers=headers).status_code == 400
        assert model.batches == []
        assert captions(client.post(f"{url}/predict", data=body[:-2], headers=headers)) == ["front", "side"]


def test_a_part_that_was_meant_as_a_file_or_the_study_is_not_dropped():
    with server() as (url, _):
        for fields in ({"images": "b.png"}, {"other": png(0)}, {"study": "s1"}):
            assert send(url, b"a", data=fields).status_code == 400


def test_an_unknown_option_is_refused_in_the_address_and_in_the_form():
    with server(placeholders=["Indication"]) as (url, model):
        for where in ("params", "data"):
            answer = send(url, b"a", **{where: {"Indication": "", "indicaton": "Cough"}})
            assert answer.status_code == 400
            assert "no option 'indicaton'. Did you mean 'Indication'" in answer.json()["detail"]
        assert model.batches == []


def test_a_placeholder_is_given_once_for_all_or_once_for_each():
    with server(placeholders=["Clinical history"]) as (url, _):
        assert captions(send(url, b"a", b"b", params={"clinical_history": "é"})) == ["aé", "bé"]
        assert captions(send(url, b"a", b"b", data={"Clinical history": ["", "y"]})) == ["a", "by"]
        study = send(url, b"a", b"b", params={"study": "s"}, data={"Clinical history": "x"})
        assert captions(study) == ["a+bx"]
        assert send(url, b"a", b"b", data={"Clinical history": list("xyz")}).status_code == 400
        answer = send(url, b"a")
        assert answer.status_code == 422
        assert "comes with no Clinical history" in answer.json()["detail"]
        assert "Clinical history" in requests.get(f"{url}/openapi.json").text


@contextmanager
def stalled(url, count, header, sent):
    """Uploads that the server has begun to read, and that go no further."""
    with ExitStack() as stack:
        clients = []
        for _ in range(count):
            client = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)
            clients.append(stack.enter_context(client))
            client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n")
            client.sendall(header + b"\r\n\r\n")
            assert client.recv(100).startswith(b"HTTP/1.1 100")
            client.sendall(sent)
        requests.get(f"{url}/health")
        yield clients


@pytest.mark.parametrize(
    ("header", "sent"), [(b"Transfer-Encoding: chunked", b"1\r\na\r\n"), (b"Content-Length: 67108864", b"a")]
)
def test_stalled_uploads_lock_nobody_out(header, sent):
    with server(max_upload_mb=64, queue=32) as (url, _), stalled(url, 40, header, sent):
        assert captions(send(url, b"a")) == ["a"]
        assert captions(requests.post(f"{url}/predict", data=iter([b"b", b"c"]))) == ["bc"]


@pytest.mark.parametrize(("size", "patience"), [(500, 60), (2000, 0)], ids=["smaller", "they are silent"])
def test_unfinished_uploads_that_fill_the_memory_give_way(size, patience):
    with (
        mock.patch.object(Limits, "queue_bytes", 4000),
        mock.patch("raycap.serving.memory.STALLED_SECONDS", patience),
        server() as (url, _),
        stalled(url, 4, b"Content-Length: 1001", bytes(1000)) as clients,
    ):
        assert requests.post(f"{url}/predict", data=b"a" * size).status_code == 200
        assert select.select(clients, [], [], 60)[0][0].recv(100).startswith(b"HTTP/1.1 503")
