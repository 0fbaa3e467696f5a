"""Which column of a table plays which part."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from raycap.errors import InputError
from raycap.settings import Settings

Role = Literal[
    "id", "captions", "concepts", "group", "split", "image", "name", "study", "patient", "visit", "extra"
]
"""`patient` and `visit` only tell which images belong together, and count in every table. `extra` is any
column that is asked for by its name."""
Uncertain = Literal["unknown", "negative", "positive", "separate"]
Located = dict[Role, list[int]]

ID_HEADERS = ("id", "image_id")
CUI_HEADERS = ("cuis", "cui")
_STUDY_KEYS = ("studyid", "accession", "accessionnumber", "studyinstanceuid", "studyuid")
_SHORT_STUDY_KEYS = tuple(
    f"{word}{number}"
    for word in ("accession", "acc", "acc.")
    for number in ("no", "no.", "nr", "num", "#", "id")
)
# Of a role's names, the challenge's come first. Within one tier, the leftmost column wins.
_USUAL: dict[Role, tuple[tuple[str, ...], ...]] = {
    "id": (ID_HEADERS, ("imageid", "filename", "file", "imagepath", "path", "image")),
    "captions": (("caption", "captions"), ("text",)),
    "concepts": (CUI_HEADERS, ("concepts",)),
    "group": ((), ("patient", "patientid", "subjectid"), ("pmcid", "article", "articleid")),
    "split": (("split",),),
    "image": (("image",), ("img",)),
    "name": (("canonical name", "name"),),
    "study": ((),),
    "patient": ((),),
    "extra": ((),),
    "visit": ((), _STUDY_KEYS),
}
_WIDER: dict[Role, tuple[tuple[str, ...], ...]] = {
    "id": (("imageindex", "dicomid", "pathtoimage", "filepath", "imagename", "sopinstanceuid"),),
    "captions": (("report", "reporttext", "radiologyreport"),),
    "concepts": (("labels", "findinglabels"), ("label", "finding", "tags"), ("classname",)),
    "group": (("deidpatientid", "mrn"),),
    "study": (("study", *_STUDY_KEYS, *_SHORT_STUDY_KEYS), ("uid",)),
}
_MASKED = r"(?:anon(?:ym(?:ous|i[sz]ed))?|deid(?:entified)?|pseudo(?:nymi[sz]ed)?|masked|hash(?:ed)?|dicom)"
_PERSON = r"(?:patient(?:en)?|pat|pt|subject|subj|participant|person|paciente|paziente)"
_NUMBER = r"(?:u?id|identifier|number|nummer|num|no|nr|key|code)"
# A number is surer than a name.
_PATIENT_COLUMNS = [
    re.compile(rf"(?:{_MASKED}|hospital|local|unique|original)?(?:{names}){_MASKED}?(?:00100020|00100010)?")
    for names in (
        rf"{_PERSON}{_NUMBER}|id{_PERSON}|patient|(?:patient)?(?:mrn|medicalrecord|medrec){_NUMBER}?(?:mrn)?"
        rf"|(?:mr|nhs|chart|unit|hospital|healthrecord)(?:number|num|no)|e?mpi(?:id)?|pid|ipp|nhc|u?subjid",
        rf"subject|participant|{_PERSON}s?name",
    )
]
_REPORT_COLUMNS = ("findings", "impression")
_OTHER_SPELLINGS = {"impression": ("impressions", "conclusion", "conclusions")}
_Name = Annotated[str, Field(min_length=1)]
_Names = Annotated[list[_Name], Field(min_length=1)]


class MissingColumn(InputError):
    """The tables lack a column that `Columns` names."""

    role = ""


class Columns(Settings):
    """The names of a corpus's columns, where they are not the usual ones. Letter case does not matter."""

    is_wide: ClassVar[bool] = False

    id: _Name | None = None
    """The column that names each image."""
    captions: _Name | None = None
    """The column of captions or reports."""
    sections: _Names | None = None
    """The sections of a report that make up the caption, such as [Findings, Impression]. Each is a column,
    or a heading in the report's text."""
    concepts: _Name | _Names | None = None
    """The column that lists each image's CUIs or label names, or a list of columns of 1, 0, -1 and blank,
    one for each label."""
    uncertain: Uncertain | None = None
    """What -1 in a label's column counts as. By default `unknown`, which leaves it out of training and of
    the scores. `separate` makes a label of its own, such as "Edema (uncertain)"."""
    blank: Literal["unknown", "negative"] | None = None
    """What a blank label counts as. By default, it is unknown in a table that usually writes 0 for an absent
    label, and negative in any other."""
    all_known: SkipJsonSchema[bool] = False
    """Makes both of these negative by default, as they were for a run whose record lacks `unknown_labels`."""
    study: _Name | None = None
    """The column of studies or accession numbers. The study is then the unit: its images share its labels
    and its split, and it gets one row of results."""
    group: _Name | None = None
    """The column of patients or articles. The images of each stay together in every split that raycap
    makes, and never retrieve one another. Without it, patients are found by the usual columns and by
    folders. DICOM headers count either way."""
    date: _Name | None = None
    """The column that says when each study was made, for a prompt's {prior}. By default a usual one, such as
    StudyDate, or else that DICOM header."""
    split: _Name | None = None
    """The column that says train, valid or test."""
    image: _Name | None = None
    """The column of the images' bytes, in a Parquet file."""

    @field_validator("sections", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _one_or_more(cls, given: Any) -> Any:
        return _listed(given) if isinstance(given, str) else given

    def widened(self, **changed: str | None) -> "Columns":
        return WideColumns(**self.model_dump() | changed)

    def name_of(self, role: Role) -> str:
        own = getattr(self, role, None)
        return ", ".join(own) if isinstance(own, list) else own or next(iter(sum(_USUAL[role], ())), role)

    def among(self, header: Sequence[str], roles: Iterable[Role]) -> dict[Role, int]:
        """The position of each role that one column of the header has."""
        names, plain = _lowered(header), list(map(_plain, header))
        found: dict[Role, int] = {}
        for role in roles:
            own, (exact, *loose) = getattr(self, role, None), _USUAL[role]
            loose += _WIDER.get(role, ()) if self.is_wide and not own else ()
            given = _lowered([own] if isinstance(own, str) else [])
            tiers = [(names, given), (names, exact), *((plain, tier) for tier in loose)]
            matches = (at for spelled, tier in tiers for at, name in enumerate(spelled) if name in tier)
            if (at := self._patient_in(header) if role == "patient" else next(matches, None)) is not None:
                found[role] = at
        return found

    def located(self, header: Sequence[str], roles: Sequence[Role]) -> Located:
        """The positions of each role. Labels and a report's sections may take several columns."""
        names, single = _lowered(header), self.among(header, roles)
        if "study" in single:
            # Beside a study's key, `image` more likely describes its images than names one.
            skipped = (names[single["study"]], "image" if not self.id else "")
            single.pop("id", None)
            single |= self.among(["" if name in skipped else name for name in names], ["id"])
        found: Located = {role: [single[role]] for role in roles if role in single}
        flags = _lowered(self._label_columns(names))
        if "concepts" in roles and flags and set(flags) <= set(names):
            found["concepts"] = list(map(names.index, flags))
        if "captions" in roles and not self.captions:
            guessed = _REPORT_COLUMNS if self.is_wide and "captions" not in found else ()
            places = [_section_in(names, name) for name in self.sections or guessed]
            if (known := [at for at in places if at is not None]) and (known == places or not self.sections):
                found["captions"] = known
        return found

    def are_sections(self, names: Sequence[str]) -> bool:
        """Whether these columns are the chosen sections themselves, and not a report to cut them from."""
        return [_section_in(names, name) for name in self.sections or ()] == list(range(len(names)))

    def rival_id(self, header: Sequence[str]) -> str | None:
        """A column of file names beside the one that is taken for the IDs, which may be mere row numbers."""
        own = self.among(header, ["id"]).get("id")
        others = [name for at, name in enumerate(header) if at != own and name.strip().lower() != "image"]
        at = None if self.id else USUAL.among(others, ["id"]).get("id")
        return None if at is None else others[at]

    def require(self, header: Iterable[str], place: object) -> None:
        """A misspelt name must not fall back on a usual one."""
        names = {name.strip().lower(): name.strip() for name in header if name.strip()}
        given = self.model_dump(
            exclude_none=True, exclude={"date", "sections", "uncertain", "blank", "all_known"}
        )
        for role, each in given.items():
            for name in self._label_columns(list(names)) if role == "concepts" else [each]:
                if name.strip().lower() not in names:
                    error = MissingColumn(
                        f"columns.{role}: {place} has no column '{name}'. {has(names.values())}"
                    )
                    error.role = role
                    raise error

    def _patient_in(self, header: Sequence[str]) -> int | None:
        if self.group and (own := self.group.strip().lower()) in (names := _lowered(header)):
            return names.index(own)
        bare = [re.sub(r"[\W_]", "", name.lower().replace("#", "no")) for name in header]
        return next(
            (at for tier in _PATIENT_COLUMNS for at, name in enumerate(bare) if tier.fullmatch(name)), None
        )

    def _label_columns(self, names: Sequence[str]) -> list[str]:
        """The command line gives a list as one text with commas."""
        if not isinstance(self.concepts, str):
            return self.concepts or []
        return [self.concepts] if self.concepts.strip().lower() in names else _listed(self.concepts)


class WideColumns(Columns):
    """Also knows the names that hospitals and public data sets use, and columns of 1 and 0 by their values.

    A corpus is read so only if the usual names find no labels in it, or if the job asks for more.
    """

    is_wide: ClassVar[bool] = True


def study_column(header: Iterable[str]) -> str | None:
    return next((name for name in header if _plain(name) in _WIDER["study"][0]), None)


def has(header: Iterable[str], most: int = 40) -> str:
    """The sentence that ends an error about a table."""
    names = [name.strip()[:60] for name in header if name.strip()]
    return f"It has: {', '.join(names[:most]) or 'none'}{', ...' * (len(names) > most)}."


def _section_in(header: Sequence[str], section: str) -> int | None:
    """Its column may be `Impression`, `section_impression` or `Impressions_EN`. The plainest wins."""
    names, own = (
        [_plain(name).removeprefix("section") for name in header],
        _plain(section).removeprefix("section"),
    )
    spellings = (
        f"{each}{end}" for each in (own, *_OTHER_SPELLINGS.get(own, ())) for end in ("", "en", "text")
    )
    return next((names.index(each) for each in spellings if each in names), None)


def _listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()] or [text]


def _lowered(names: Iterable[str]) -> list[str]:
    return [name.strip().lower() for name in names]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


USUAL = Columns()
