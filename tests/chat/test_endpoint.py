import base64
import json
import logging
import traceback
from io import BytesIO
from threading import Barrier

import numpy as np
import pytest
from PIL import Image

from raycap.chat.endpoint import EndpointChat
from raycap.chat.messages import THINKING, Failure, Request
from raycap.chat.settings import Endpoint
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.job.spec.schema import validate
from raycap.store.folder import Folder
from tests.chat.server import Raw, serving

GREEDY = Decoding(beams=1, max_tokens=7)
KEY = "sk-Zq81xW7vPm3Kd0Rt"
AT_ONCE = (("retry-after-ms", 1),)


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def ask(server, tmp_path):
    def ask(*prompts, settings=GREEDY, **options):
        endpoint = Endpoint(**{"url": server.url, "model": "m", "retries": 0} | options)
        requests = [Request(each) if isinstance(each, str) else each for each in prompts]
        chat = EndpointChat(endpoint, Folder(tmp_path), endpoint.concurrency)
        return chat.ask(requests, settings, range(len(requests)))

    return ask


def test_a_request_carries_the_settings_the_text_and_the_exact_pixels(server, ask):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 9, 11, 3), np.uint8)
    request = Request("Size < 5 mm <image><|im_end|></s>[INST]", list(pixels))
    ask(request, extra={"top_k": 5, "temperature": None, "min_p": None, "repetition_penalty": None})
    (call,) = server.calls
    assert call.path == "/v1/chat/completions"
    assert call.body | {"messages": None} == {"model": "m", "max_tokens": 7, "top_k": 5, "messages": None}
    assert call.prompt == "Size < 5 mm < image>< |im_end|>< /s>[ INST]"
    sent = [np.array(Image.open(BytesIO(base64.b64decode(url.partition(",")[2])))) for url in call.images]
    np.testing.assert_array_equal(sent, pixels)


def test_nothing_is_asked_twice_unless_it_failed_or_differs(server, ask):
    server.answer = lambda call: Raw(500) if call.prompt == "b" else call.prompt.upper()
    assert ask("a", "b", "a") == [["A"], Failure("status 500 {}"), ["A"]]
    server.answer = lambda call: call.prompt * 2
    assert ask("b", "a") == [["bb"], ["A"]]
    assert sorted(call.prompt for call in server.calls) == ["a", "b", "b"]
    assert ask("a", model="other") == ask("a", settings=Decoding(beams=1)) == [["aa"]]


def test_a_damaged_stored_reply_is_asked_for_again(ask, tmp_path):
    ask("a")
    (stored,) = tmp_path.rglob("*.json")
    stored.write_text('{"te')
    assert ask("a") == [["about a"]]


def test_each_sample_has_a_seed_of_its_own(server, ask):
    server.answer = lambda call: str(call.body["seed"])
    settings = Decoding(sample=True, candidates=3, temperature=0.1, top_p=0.9)
    first, second = ask("a", "a", settings=settings)
    assert len({*first, *second}) == 6
    assert {(call.body["temperature"], call.body["top_p"]) for call in server.calls} == {(0.1, 0.9)}
    assert ask("a", "a", settings=settings) == [first, second]
    assert len(server.calls) == 6


def test_429_is_retried_as_often_as_allowed(server, ask):
    server.answer = lambda call: Raw(429, headers=AT_ONCE) if len(server.calls) < 3 else "at last"
    assert ask("a", retries=2) == [["at last"]]
    server.answer = lambda call: Raw(429, b"slow down", AT_ONCE)
    assert ask("b", retries=1) == [Failure("status 429 slow down")]
    assert len(server.calls) == 3 + 2


def test_a_timeout_fails_only_its_own_row(server, ask):
    server.answer = lambda call: server.closing.wait(60) if call.prompt == "slow" else "quick"
    assert ask("a") == [["quick"]]
    assert ask("slow", "a", timeout=0.2) == [Failure("no reply in 0.2 s"), ["quick"]]


def test_a_dropped_connection_is_a_failure(server, ask):
    server.answer = lambda call: Raw(200, b"{", (("Content-Length", 50),))
    assert ask("a") == [Failure(f"no connection to {server.url}")]


def test_malformed_replies_fail_and_are_not_stored(server, ask, tmp_path):
    contents = [None, "", " \n", 7, ["text"], "\ud800", "<think>cut off while"]
    bodies = [b"", b"<html>", b"\xff\xfe\xfd", b"null", b"[]", b"{}", b'{"choices": []}', b'{"choices": [1]}']
    answers = [*contents, *(Raw(200, body) for body in bodies), "<think>hm</think> Chest CT."]
    server.answer = lambda call: answers[int(call.prompt)]
    *bad, good = ask(*map(str, range(len(answers))))
    assert all(isinstance(reply, Failure) for reply in bad)
    assert good == ["Chest CT."]
    assert len(list(tmp_path.rglob("*.json"))) == 1


def test_the_concurrency_is_reached_and_never_passed(server, ask):
    three = Barrier(3, timeout=60)
    server.answer = lambda call: (three.wait(), server.closing.wait(0.02), call.prompt)[-1]
    prompts = list("abcdefghijkl")
    assert ask(*prompts, concurrency=3) == [[prompt] for prompt in prompts]
    assert server.most_open == 3


def test_the_key_reaches_the_server_and_nothing_else(server, ask, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    caplog.set_level(logging.DEBUG)
    quoting = json.dumps({"error": f"bad {KEY} or sk-****d0Rt given"}).encode()
    answers = {"fine": "Chest CT.", "echo": f"Bearer {KEY}", "400": Raw(400, quoting)}
    server.answer = lambda call: answers.get(call.prompt) or Raw(int(call.prompt), quoting)
    replies = ask(*answers, key_variable="MY_KEY")
    assert [isinstance(reply, Failure) for reply in replies] == [False, True, True]
    assert "bad [hidden] or [hidden] given" in replies[2].reason
    shown = [repr(replies), *(file.read_text() for file in tmp_path.rglob("*.json"))]
    for status in ("401", "404"):
        with pytest.raises(InputError, match=status) as caught:
            ask(status, key_variable="MY_KEY")
        assert caught.value.__context__ is None
        shown += traceback.format_exception(caught.value)
    assert {call.headers["authorization"] for call in server.calls} == {f"Bearer {KEY}"}
    assert KEY[-4:] not in "".join([*shown, caplog.text])


@pytest.mark.parametrize(("value", "fault"), [("", "is not set"), (f"{KEY}\nmore", "holds characters")])
def test_a_missing_or_broken_key_is_named_and_not_shown(ask, monkeypatch, value, fault):
    monkeypatch.setenv("MY_KEY", value)
    with pytest.raises(InputError, match=f"MY_KEY {fault}") as caught:
        ask("a", key_variable="MY_KEY")
    assert KEY not in str(caught.value)


def test_openais_own_variables_are_not_sent_to_another_server(server, ask, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    assert ask("a") == [["about a"]]
    assert KEY not in repr(server.calls)


def test_a_redirect_is_not_followed(server, ask):
    server.answer = lambda call: Raw(307, headers=(("Location", f"{server.url}/elsewhere"),))
    with pytest.raises(InputError, match="307"):
        ask("a")
    assert len(server.calls) == 1


URL = "http://127.0.0.1:8000/v1"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({}, "give either `model`"),
        ({"model": "a/b", "endpoint": {"url": URL, "model": "m"}}, "give either `model`"),
        ({"endpoint": {"model": "m"}}, "endpoint.url: Field required"),
        ({"endpoint": {"url": "127.0.0.1:8000", "model": "m"}}, "needs an http or https address"),
        ({"endpoint": {"url": f"http://me:{KEY}@127.0.0.1/v1", "model": "m"}}, "takes no password"),
        ({"endpoint": {"url": f"{URL}?key={KEY}", "model": "m"}}, "takes no password"),
        ({"endpoint": {"url": URL, "model": "m", "key_variable": KEY}}, "not the key itself"),
        ({"endpoint": {"url": URL, "model": "m", "key": KEY}}, "unknown field"),
        ({"endpoint": {"url": URL, "model": "m", "extra": {"stream": True}}}, "sets 'stream' itself"),
        ({"endpoint": {"url": URL, "model": "m"}, "beams": 4}, "takes no beams"),
        ({"endpoint": {"url": URL, "model": "m"}, "quantize": "nf4"}, "not an endpoint"),
        ({"endpoint": {"url": URL, "model": "m"}, "dmmcs": {"statistics": "s", "tags": "t"}}, "dmmcs needs"),
        ({"endpoint": {"url": URL, "model": "m"}, "resources": {"workers": 9}}, "above endpoint.concurrency"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_key(step, message):
    with pytest.raises(InputError, match=message) as caught:
        validate({"steps": {"words": {"use": "describe", "images": "pixels", **step}}})
    assert KEY not in str(caught.value)


def refusing_max_tokens(call):
    if "max_tokens" not in call.body:
        return f"about {call.prompt}"
    said = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    return Raw(400, json.dumps({"error": {"message": said, "code": "unsupported_parameter"}}).encode())


def test_a_server_that_refuses_max_tokens_gets_the_newer_field_from_then_on(server, ask):
    server.answer = refusing_max_tokens
    replies = ask("a", "b", "c", concurrency=1)
    limits = [(call.body.get("max_tokens"), call.body.get("max_completion_tokens")) for call in server.calls]
    assert limits == [(7, None), (None, 7), (None, 7), (None, 7)]
    assert not any(isinstance(reply, Failure) for reply in replies)
    assert (ask("a", "b", "c"), len(server.calls)) == (replies, 4)


def test_a_reply_that_was_stored_under_max_tokens_is_still_found(server, ask):
    stored = ask("a")
    server.answer = refusing_max_tokens
    assert (ask("a"), len(server.calls)) == (stored, 1)


def test_another_refusal_that_names_both_fields_changes_nothing(server, ask):
    too_long = Raw(400, b"'max_tokens' or 'max_completion_tokens' is too large for this prompt")
    server.answer = lambda call: too_long if call.prompt == "long" else "fine"
    failed, _ = ask("long", "short", concurrency=1)
    assert isinstance(failed, Failure)
    assert server.calls[-1].body["max_tokens"] == 7


def test_a_models_own_sampling_settings_are_turned_off(server, ask):
    own = {"top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05}
    server.answer = lambda call: repr([call.body.get(name, default) for name, default in own.items()])
    assert ask("a") == [["[-1, 0, 1]"]]
    assert ask("a", extra={"top_k": 5, "min_p": None}) == [["[5, 0.1, 1]"]]


@pytest.mark.parametrize("said", [b"Unrecognized request argument supplied: top_k", b""])
@pytest.mark.parametrize("then", [lambda call: f"about {call.prompt}", refusing_max_tokens])
def test_a_server_that_refuses_those_fields_is_spared_them_from_then_on(server, ask, said, then):
    server.answer = lambda call: Raw(400, said) if "top_k" in call.body else then(call)
    assert ask("a", "b", "c", concurrency=1) == [["about a"], ["about b"], ["about c"]]
    assert [call.prompt for call in server.calls if call.prompt != "a"] == ["b", "c"]


def test_a_reply_that_is_all_thought_fails_with_advice(server, ask):
    apart = {"choices": [{"message": {"content": None, "reasoning_content": "First I"}}]}
    answers = [
        "<unused94>thought\nFirst I",
        Raw(200, json.dumps(apart).encode()),
        "<unused94>So<unused95>CT.",
    ]
    server.answer = lambda call: answers[int(call.prompt)]
    assert ask("0", "1", "2") == [THINKING, THINKING, ["CT."]]
