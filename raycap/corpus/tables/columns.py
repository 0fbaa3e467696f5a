"""Which column of a table plays which part."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from raycap.errors import InputError
from raycap.settings import Settings

Role = Literal["id", "captions", "concepts", "group", "split", "image", "name"]

ID_HEADERS = ("id", "image_id")
# Of a role's names, the challenge's come first. Within one tier, the leftmost column wins.
_USUAL: dict[Role, tuple[tuple[str, ...], ...]] = {
    "id": (ID_HEADERS, ("imageid", "filename", "file", "imagepath", "path", "image")),
    "captions": (("caption", "captions"), ("text",)),
    "concepts": (("cuis", "cui"), ("concepts",)),
    "group": ((), ("patient", "patientid", "subjectid"), ("pmcid", "article", "articleid")),
    "split": (("split",),),
    "image": (("image",), ("img",)),
    "name": (("canonical name", "name"),),
}
_Name = Annotated[str | None, Field(min_length=1)]


class Columns(Settings):
    """The names of a corpus's columns, where they are not the usual ones. Letter case does not matter."""

    id: _Name = None
    """The column that names each image."""
    captions: _Name = None
    """The column of captions."""
    concepts: _Name = None
    """The column of concepts."""
    group: _Name = None
    """The column of patients or articles. The images of each stay together in every split that raycap
    makes."""
    split: _Name = None
    """The column that says train, valid or test."""
    image: _Name = None
    """The column of the images' bytes, in a Parquet file."""

    def name_of(self, role: Role) -> str:
        return getattr(self, role, None) or next(name for tier in _USUAL[role] for name in tier)

    def among(self, header: Sequence[str], roles: Iterable[Role]) -> dict[Role, int]:
        """The position of each role that the header has."""
        names = [name.strip().lower() for name in header]
        plain = [re.sub(r"[\s_-]", "", name) for name in names]
        found: dict[Role, int] = {}
        for role in roles:
            own, (exact, *loose) = (getattr(self, role, None) or "").strip().lower(), _USUAL[role]
            tiers = [(names, (own,) if own else ()), (names, exact), *((plain, tier) for tier in loose)]
            matches = (at for spelled, tier in tiers for at, name in enumerate(spelled) if name in tier)
            if (at := next(matches, None)) is not None:
                found[role] = at
        return found

    def rival_id(self, header: Sequence[str]) -> str | None:
        """A column of file names beside the one that is taken for the IDs, which may be mere row numbers."""
        own = self.among(header, ["id"]).get("id")
        others = [name for at, name in enumerate(header) if at != own and name.strip().lower() != "image"]
        at = None if self.id else self.among(others, ["id"]).get("id")
        return None if at is None else others[at]

    def require(self, header: Iterable[str], place: object) -> None:
        """A misspelt name must not fall back on a usual one."""
        names = {name.strip().lower(): name.strip() for name in header if name.strip()}
        for role, name in self.model_dump(exclude_none=True).items():
            if name.strip().lower() not in names:
                raise InputError(
                    f"columns.{role}: {place} has no column '{name}'. "
                    f"It has: {', '.join(list(names.values())[:30]) or 'none'}."
                )


USUAL = Columns()
