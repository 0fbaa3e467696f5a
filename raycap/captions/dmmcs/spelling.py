"""Follows how tokens spell words, in tensors, so that no beam is decoded to text and the host never waits.

A run of letters is held as its polynomial hash, which a token's own letters extend in one step.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raycap.captions.dmmcs.words import between_breaks

NO_WORD = 0
_BASE, _MODULUS = 1_099_511_628_211, 2**64


def _signed(value: int) -> int:
    """As 64-bit integers wrap around in a tensor."""
    return (value + _MODULUS // 2) % _MODULUS - _MODULUS // 2


def _hashed(letters: str) -> int:
    return _signed(reduce(lambda total, letter: total * _BASE + ord(letter), letters, 0))


class Speller(NamedTuple):
    """The first five have a row for each token, and a last one for the tokens that the tokenizer lacks."""

    shift: Tensor
    head: Tensor
    """The token's letters up to its first space or mark. With `shift`, they extend the open word."""
    breaks: Tensor
    """Whether it has a space or a mark, and so closes that word."""
    inner: Tensor
    """The numbers of the known words that lie wholly inside it."""
    tail: Tensor
    """Its letters after the last break, which open the next word."""
    hashes: Tensor
    """Of the known words, in rising order."""
    numbers: Tensor

    @classmethod
    def of(cls, tokenizer: Any, words: Sequence[str]) -> "Speller":
        """The known `words` are numbered from 1."""
        # Alone, a token decodes without the space that it begins with.
        anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
        skipped = len(tokenizer.decode(anchor, skip_special_tokens=True))
        texts = (
            tokenizer.decode([*anchor, each], skip_special_tokens=True) for each in range(len(tokenizer))
        )
        pieces = [*(between_breaks(text[skipped:]) for text in texts), [""]]
        numbers = {word: number for number, word in enumerate(words, 1)} | {"": NO_WORD}
        inner = [[numbers[word] for word in piece[1:-1] if numbers.get(word)] for piece in pieces]
        most, known = max(map(len, inner)), sorted((_hashed(word), at) for word, at in numbers.items())
        return cls(
            torch.tensor([_signed(pow(_BASE, len(piece[0]), _MODULUS)) for piece in pieces]),
            torch.tensor([_hashed(piece[0]) for piece in pieces]),
            torch.tensor([len(piece) > 1 for piece in pieces]),
            torch.tensor([own + [NO_WORD] * (most - len(own)) for own in inner], dtype=torch.long),
            torch.tensor([_hashed(piece[-1]) for piece in pieces]),
            *map(torch.tensor, zip(*known, strict=True)),
        )

    def add(self, letters: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From the letters of each text's last word, which may still grow, and one more token.

        Returns the new last letters, and along a further axis the words that the token has closed, followed
        by the word that those last letters spell. A text with no letters yet has 0.
        """
        tokens = tokens.clamp(max=len(self.head) - 1)
        grown, breaks = letters * self.shift[tokens] + self.head[tokens], self.breaks[tokens]
        letters = self.tail[tokens].where(breaks, grown)
        asked = torch.stack([grown * breaks, letters], -1)
        places = torch.searchsorted(self.hashes, asked).clamp(max=len(self.hashes) - 1)
        found = self.numbers[places] * (self.hashes[places] == asked)
        return letters, torch.cat([found[..., :1], self.inner[tokens], found[..., 1:]], -1)
