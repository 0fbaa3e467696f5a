"""Finds a study's files by their DICOM headers, for an export whose names and folders say nothing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from raycap.corpus.columnar.arrays import batches
from raycap.corpus.corpus import Corpus
from raycap.corpus.layouts.image_ids import Images
from raycap.corpus.layouts.listing import Tree
from raycap.corpus.layouts.parquet_images import Cell
from raycap.corpus.patients.headers import Header, headers_of
from raycap.corpus.patients.identifiers import key_of, spelled

Members = dict[str, list[int]]
"""The rows of each study's images in a listing."""
BY_HEADERS = -1
"""The `study_depth` of a corpus whose studies were found by their headers."""

_UID = re.compile(r"[0-9][0-9.]{0,63}")


def headers_at(tree: Tree, images: Images, rows: Sequence[int]) -> list[Header]:
    """Each file is read once, however many tables ask. An export has the header of its original."""
    found, alike = list[Header](), dict[Header, Header]()
    for batch in batches(rows):
        tree.status.doing = f"Finding the studies in DICOM headers: {len(found):,} of {len(rows):,}"
        files = [tree.originals.get(file, file) for file in images.files.cells.at(np.array(batch))]
        keys = [(file.path, file.inside) if file.inside else file.path for file in files]
        due = {key: file for key, file in zip(keys, files, strict=True) if key not in tree.headers}
        # A Parquet cell cannot be read without its pixels.
        read = headers_of(tree.fs, ([] if isinstance(file.inside, Cell) else [file] for file in due.values()))
        tree.headers.update(zip(due, (alike.setdefault(each, each) for each in read), strict=True))
        found += map(tree.headers.__getitem__, keys)
    return found


def by_headers(tree: Tree, images: Images, studies: Collection[str], rows: Sequence[int]) -> Members:
    """By AccessionNumber or StudyInstanceUID. A file that lacks its accession goes with its UID's others."""
    headers = headers_at(tree, images, rows)
    distinct = dict.fromkeys(headers)
    of_accession = _matched({each.accession for each in distinct}, studies)
    of_uid = {each.study: each.study for each in distinct if each.study in studies}
    accessions = defaultdict(set)
    for each in (each for each in distinct if each.study and each.accession):
        accessions[each.study].add(each.accession)
    only = {uid: of_accession.get(min(own)) for uid, own in accessions.items() if len(own) == 1}
    found: Members = defaultdict(list)
    for row, header in zip(rows, headers, strict=True):
        by_accession = of_accession.get(header.accession) if header.accession else only.get(header.study)
        if study := of_uid.get(header.study) or by_accession:
            found[study].append(row)
    return dict(found)


def _matched(accessions: set[str], studies: Collection[str]) -> dict[str, str]:
    """A spreadsheet drops leading zeros, so other spellings count too where they leave no doubt."""
    found = {each: each for each in accessions if each in studies}
    spellings = _by_key(study for study in studies if study not in found)
    for key, own in _by_key(accessions - found.keys()).items():
        if len(own) == 1 == len(spellings.get(key, ())):
            found[own[0]] = spellings[key][0]
    return found


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        if text := spelled(name):
            found[key_of(text)].append(name)
    return found


def uid_of(header: Header) -> str | None:
    """Only what is well formed is shown, since a damaged header may hold anything there."""
    return header.study if _UID.fullmatch(header.study) else None


def study_uids(corpus: Corpus, split: str, ids: Iterable[str]) -> list[str | None]:
    """That of each study's first file."""
    return list(map(uid_of, headers_of(corpus.fs, map(corpus.splits[split].images_of, ids))))
