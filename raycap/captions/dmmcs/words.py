"""What counts as a word, in a whole text and token by token."""

import re
from collections.abc import Mapping
from typing import Any

_WORD = re.compile(r"[^\W_]+")
_STOP_WORDS = frozenset(
    _WORD.findall(
        "a an the this that these those it its he she his her they their there which who "
        "and or but as than then also both not no of in on at to from by for with into "
        "is are was were be been being has have had can may s"
    )
)
NO_WORD = 0
_REMEMBERED = 1_000_000


def words_of(text: str) -> list[str]:
    return [word for word in _WORD.findall(text.lower()) if word not in _STOP_WORDS]


class Speller:
    """Follows how tokens spell words, so that no beam is ever decoded to text again."""

    def __init__(self, tokenizer: Any, numbers: Mapping[str, int]) -> None:
        """`numbers` gives each known word's row, from 1."""
        self.tokenizer, self.numbers = tokenizer, numbers
        # Alone, a token decodes without the space that it begins with.
        self.anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.skipped = len(tokenizer.decode(self.anchor, skip_special_tokens=True))
        self.pieces: dict[int, str] = {}
        self.moves: dict[tuple[str, int], tuple[str, int, tuple[int, ...]]] = {}

    def add(self, letters: str, token: int) -> tuple[str, int, tuple[int, ...]]:
        """From the letters of a text's last word, which may still grow, and one more token.

        Returns the new last letters, the word that they spell, and the words that the token has closed.
        """
        if (move := self.moves.get((letters, token))) is None:
            text = letters + self._piece(token)
            words = _WORD.findall(text)
            last = words.pop() if words and text.endswith(words[-1]) else ""
            closed = tuple(self.numbers[word] for word in words if word in self.numbers)
            if len(self.moves) >= _REMEMBERED:
                self.moves.clear()
            move = self.moves[letters, token] = last, self.numbers.get(last, NO_WORD), closed
        return move

    def _piece(self, token: int) -> str:
        if token not in self.pieces:
            # A model's output layer may be wider than its tokenizer.
            tokens = [*self.anchor, token] if token < len(self.tokenizer) else self.anchor
            self.pieces[token] = self.tokenizer.decode(tokens, skip_special_tokens=True)[
                self.skipped :
            ].lower()
        return self.pieces[token]
