"""What a file or folder is for, by the names that ROCOv2, ImageCLEF and the hub have given them."""

import re

from raycap.corpus.layouts.listing import last
from raycap.corpus.tables.labels import IMAGE_ENDINGS

SPLITS = ("train", "valid", "test")
ALIASES = {"train": "train", "training": "train", "valid": "valid", "validation": "valid", "val": "valid"}
ALIASES |= {"test": "test", "testing": "test"}
NAME_TABLES = ("cui_mapping", "cui_names")
NAMED_FOR_LABELS = re.compile(r"label|caption|report|annotation|concept|finding|metadata|cuis")
NO_LABELS = re.compile(r"sample_?submission")
"""Kaggle's example of a submission has the columns of the labels, and made-up values."""

_TABLE = re.compile(r"(.*?)\.(?:csv|tsv)(?:\.gz)?", re.IGNORECASE)
_LABEL_FILE = re.compile(r"(.*?)\.(?:(?:csv|tsv|json|jsonl|ndjson)(?:\.gz)?|xls[xm])")
_ROCO_TABLES = {"captions.txt": "captions", "cuis.txt": "concepts"}
_SPELLINGS = (
    (re.compile(r"^imageclef\w*?_20[0-9]{2}_"), ""),
    (re.compile(r"^caption_prediction_([a-z]+)_labels"), r"\1_captions"),
    (re.compile(r"^concept_detection_([a-z]+)_labels"), r"\1_concepts"),
)


def usual_name(name: str) -> str:
    """`train_captions.csv` for `ImageCLEFmedical_Caption_2023_caption_prediction_train_labels.csv`."""
    name = last(name).lower()
    for pattern, usual in _SPELLINGS:
        name = pattern.sub(usual, name)
    return name


def table_stem(name: str) -> str | None:
    """None for a file that is no text table."""
    match = _TABLE.fullmatch(usual_name(name)) if "sv" in name[-6:].lower() else None
    return match[1] if match else None


def label_stem(name: str) -> str | None:
    """Also for a workbook, JSON, and the two text files of the original ROCO."""
    if name.lower().endswith(IMAGE_ENDINGS):
        return None
    match = _LABEL_FILE.fullmatch(usual := usual_name(name))
    return match[1] if match else _ROCO_TABLES.get(usual)


def aliases_of(split: str) -> list[str]:
    return [alias for alias, name in ALIASES.items() if name == split]


def split_named_in(path: str) -> str | None:
    """As in `data/validation-00000-of-00004.parquet` or `default/test/0000.parquet`."""
    return next(reversed(splits_named_in(path)), None)


def splits_named_in(path: str) -> list[str]:
    return [ALIASES[word] for word in re.findall(r"[a-z]+", path.lower()) if word in ALIASES]
