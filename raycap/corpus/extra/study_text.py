"""The text that fills a prompt's placeholders: any column of the corpus, and `prior`."""

from collections.abc import Iterable, Mapping

from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.lookup import column_names, column_of, columns_of
from raycap.corpus.extra.prior import priors_of
from raycap.corpus.extra.tables import plain
from raycap.corpus.tables.labels import TASKS
from raycap.errors import InputError

PRIOR = "prior"
_REPORT_PARTS = ("findings", "impression", "conclusion", "report")
_FEWEST_COPIES = 3


def text_of(corpus: Corpus, split: str, fields: Iterable[str]) -> dict[str, Mapping[str, str]]:
    """For each field, the text of each ID that has any. The split keeps it, and passes it on to its parts."""
    kept = corpus.split(split).text
    for name in fields:
        if name not in kept:
            try:
                kept[name] = _read(corpus, split, name)
            except InputError as error:
                raise InputError(f"the prompt's {{{name}}} cannot be filled. {error}") from None
    return {name: kept[name] for name in fields}


def text_for(text: Mapping[str, Mapping[str, str]], key: str) -> dict[str, str]:
    return {name: column.get(key, "") for name, column in text.items()}


def _read(corpus: Corpus, split: str, name: str) -> dict[str, str]:
    """A column that is called `prior` goes before what raycap would find."""
    if plain(name) == PRIOR and PRIOR not in map(plain, column_names(corpus, split)):
        if not (priors := priors_of(corpus, split)) and split == "train":
            raise InputError("No training study has an earlier report of the same patient.")
        return priors
    values = column_of(corpus, split, name)
    if _is_read_as_labels(corpus, split, name) or _copies_captions(corpus, split, name, values):
        raise InputError(
            f"The column {name} holds the captions or labels of '{split}', which a model must not be shown. "
            "For the patient's earlier report, use {prior}."
        )
    return values


def _is_read_as_labels(corpus: Corpus, split: str, name: str) -> bool:
    own, header = corpus.split(split), column_names(corpus, split)
    tasks = [task for task in TASKS if own.labels(task)]
    located = columns_of(corpus).located(header, tasks)
    targets = [header[at] for task in tasks for at in located.get(task, ())]
    return plain(name) in map(plain, [*targets, *(corpus.named_labels if own.concepts else ())])


def _copies_captions(corpus: Corpus, split: str, name: str, values: Mapping[str, str]) -> bool:
    """Whether most of its cells hold their own caption, or a large part of it, under another name."""

    def words(text: str) -> str:
        return f" {' '.join(''.join(each if each.isalnum() else ' ' for each in text.lower()).split())} "

    def is_copy(value: str, caption: str) -> bool:
        is_large = 2 * len(value) >= len(caption) or plain(name).endswith(_REPORT_PARTS)
        return caption in value or (value in caption and is_large)

    captions = corpus.split(split).captions or {}
    pairs = [(value, caption) for key, caption in captions.items() if (value := values.get(key)) and caption]
    pairs = pairs[:: 1 + len(pairs) // 2000]
    copies = sum(is_copy(words(value), words(caption)) for value, caption in pairs)
    # Where nothing has changed, a prior often is the same as the new report.
    return copies >= _FEWEST_COPIES and copies > len(pairs) * (0.9 if plain(name) == PRIOR else 0.5)
