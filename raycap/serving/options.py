"""What a request says beside its files: the study, and the text for the prompts' placeholders."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastapi import HTTPException

from raycap.corpus.extra.tables import plain
from raycap.errors import InputError, suggest
from raycap.predicting.given_images import Content
from raycap.predicting.given_text import with_text

STUDY = "study"

Options = Iterable[tuple[str, str]]
"""Names and values, from the address or from the form."""


def require_known(options: Options, placeholders: Sequence[str]) -> None:
    """An option that was passed over would look as if it had been applied."""
    for name, _ in options:
        if name != STUDY and plain(name) not in map(plain, placeholders):
            hint = suggest(name[:60], [STUDY, *placeholders])
            raise HTTPException(400, f"There is no option '{name[:60]}'. {hint}")


def with_options(contents: Sequence[Content], options: Options, placeholders: Sequence[str]) -> list[Content]:
    """A placeholder is given once for all, or once for each in their order."""
    values = defaultdict(list)
    for name, value in options:
        values[plain(name)].append(value)
    given = {name: each for name in placeholders if (each := values[plain(name)])}
    for name, each in given.items():
        if len(each) not in (1, len(contents)):
            raise HTTPException(
                400,
                f"{name} is given {len(each)} times, for {len(contents)} predictions. Give it once, or once "
                "for each.",
            )
    try:
        return [
            with_text(content, {name: each[at % len(each)] for name, each in given.items()}, placeholders)
            for at, content in enumerate(contents)
        ]
    except InputError as error:
        raise HTTPException(422, str(error)) from None
