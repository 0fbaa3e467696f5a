from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from raycap.errors import InputError
from raycap.prompt_templates import escaped, fill, template_of

TRICKY = st.lists(st.sampled_from(["{a}", "{b}", "{{a}}", "{", "}", "\\1", "\\g<0>", "x"])).map("".join)


@given(TRICKY, TRICKY)
def test_values_are_never_expanded(a, b):
    assert fill("{a}|{b}|{a}", a=a, b=b) == f"{a}|{b}|{a}"


@given(TRICKY)
def test_an_escaped_text_fills_as_itself(text):
    assert fill(escaped(text)) == text
    assert fill(escaped("{a} {{a}} {a b}", kept="a"), a=text) == text + " {a} {a b}"


def test_other_braces_are_text():
    assert fill('{"box": {"x": 1}} {} {0} {a.b} {{a}} {a}', a="A") == '{"box": {"x": 1}} {} {0} {a.b} {a} A'


def test_an_unknown_field_is_refused_by_name():
    prompt = TypeAdapter(Annotated[str | None, template_of("draft", "references")])
    assert [prompt.validate_python(each) for each in (None, "{draft}")] == [None, "{draft}"]
    with pytest.raises(ValidationError, match=r"no field \{reference\}. Did you mean 'references'"):
        prompt.validate_python("{draft} {reference}")
    with pytest.raises(InputError, match=r"no field \{b\}"):
        fill("{b}", a="A")
