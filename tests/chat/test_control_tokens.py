from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from raycap.chat.control_tokens import plain_for

NAMES = ["<a>", "<ab>", "<<a", "[b]", "a\nb"]


@given(st.lists(st.sampled_from([*NAMES, *"<>[]ab \n"])).map("".join))
def test_a_space_follows_the_first_character_of_every_name_and_no_other(text):
    added = {token: SimpleNamespace(content=name, special=True) for token, name in enumerate(NAMES)}
    expected = (letter + " " * text.startswith(tuple(NAMES), at) for at, letter in enumerate(text))
    assert plain_for(SimpleNamespace(added_tokens_decoder=added))(text) == "".join(expected)
