"""The chat records of LLaVA, LLaMA-Factory and ms-swift. An image's caption is the first answer about it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from raycap.thoughts import answer_in

# LLaVA-Med's files have the last spelling.
TURNS = ("conversations", "conversation", "messages", "conversatons")
_QUESTIONS, _ANSWERS = ("query", "instruction", "prompt"), ("response", "output", "completion", "chosen")
_IMAGES = ("image", "images", "image_path", "image_paths")
_OF_THE_CHAT = {*TURNS, *_QUESTIONS, *_ANSWERS, *_IMAGES, "input", "system", "history", "id", "kto_tag"}
_ANSWERING = ("gpt", "assistant", "model", "bot")
_ASKING = ("human", "user", "system", "observation", "function_call", "tool", "tool_call", "tool_response")
_PATH_IN_TEXT = re.compile(r"<img>(.*?)</img>")
_NO_CAPTION = re.compile(r"<image>|<img>.*?</img>|</?answer>", re.DOTALL)
_PEEK = 100
_NOTES = {
    "no image": "{count:,} records of {place} have no image, and are left out.",
    "rejected": "{count:,} records of {place} are marked as bad answers, and are left out.",
    "repeat": "{count:,} records of {place} are about an image that an earlier one has, and are left out.",
    "turns": "{count:,} records of {place} have several answers. The first of each is used.",
    "no answer": "{count:,} records of {place} have no answer, so their captions are blank.",
}

Record = tuple[int, dict[str, Any]]


def without_chats(
    place: object, columns: Columns, records: Iterable[Record], notes: list[str]
) -> Iterable[Record]:
    """Chat records become plain ones, with a path and a caption. Other records stay as they are."""
    head = list(islice(rest := iter(records), _PEEK))
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    names = {key.strip().lower() for key in keys}
    is_chat = names & {*TURNS} or (names & {*_ANSWERS} and names & {*_QUESTIONS})
    if not is_chat or columns.widened().located(keys, ["captions"]):
        return chain(head, rest)
    chats, counts = dict[tuple[str, ...], tuple[int, dict[str, Any], str]](), Counter[str]()
    image_keys = [columns.image.lower()] if columns.image else _IMAGES
    for line, record in chain(head, rest):
        chat = {key.strip().lower(): value for key, value in record.items()}
        try:
            paths, answers = _paths(chat, image_keys), _answers(chat)
        except InputError as error:
            raise InputError(f"{place}, record {line}: {error}") from None
        is_rejected = any(chat.get(key) is False for key in ("label", "kto_tag"))
        if fault := "no image" if not paths else "rejected" if is_rejected else "repeat" * (paths in chats):
            counts[fault] += 1
            continue
        counts.update(["turns"] * (len(answers) > 1) + ["no answer"] * (not any(answers[:1])))
        chats[paths] = line, record, next(iter(answers), "")
    if not chats:
        raise InputError(f"{place} holds chat records, and none names an image under '{image_keys[0]}'.")
    notes.append(
        f"{place} holds chat records. Their answers are the captions, and their questions are not used."
    )
    notes += [_NOTES[kind].format(count=count, place=place) for kind, count in counts.items() if count]
    return _plain(chats, columns)


def answers_in(turns: Any) -> list[str]:
    """What the model says once it has been shown an image, without images' marks and its reasoning."""
    said = list(_turns(turns))
    shown = (at for at, (speaker, content) in enumerate(said) if speaker in _ASKING and _has_image(content))
    return [_caption(content) for speaker, content in said[next(shown, 0) :] if speaker in _ANSWERING]


def first_answer(turns: Any) -> str:
    return next(iter(answers_in(turns)), "")


def turns_column(header: Sequence[str], columns: Columns) -> str | None:
    """A column of chat turns gives a table's captions, unless another does."""
    turns = next((name for name in header if name.strip().lower() in TURNS), None)
    return None if not turns or columns.widened().located(header, ["captions"]) else turns


def _has_image(content: Any) -> bool:
    return any(
        "image" in str(part.get("type")) if isinstance(part, dict) else re.search("<image>|<img>", str(part))
        for part in _listed(content)
    )


def _plain(
    chats: Mapping[tuple[str, ...], tuple[int, dict[str, Any], str]], columns: Columns
) -> Iterator[Record]:
    """A record's `id` need not name a file. If any record has several images, all are studies."""
    ids = [record.get("id") for _, record, _ in chats.values()]
    has_ids = None not in ids and len(set(map(str, ids))) == len(ids)
    are_studies = any(len(paths) > 1 for paths in chats)
    key = columns.image or (columns.id if (columns.id or "").lower() in _IMAGES else None) or "image_path"
    dropped = (_OF_THE_CHAT | {key.lower()}) - {(columns.id or "").lower()}
    for paths, (line, record, caption) in chats.items():
        others = {
            name: value
            for name, value in record.items()
            if name.strip().lower() not in dropped and not (name == "label" and isinstance(value, bool))
        }
        study = {"study": record["id"] if has_ids else paths[0]} if are_studies else {}
        yield from ((line, study | others | {key: path, "caption": caption}) for path in paths)


def _paths(chat: Mapping[str, Any], keys: Iterable[str]) -> tuple[str, ...]:
    given = next((chat[key] for key in keys if chat.get(key)), None)
    if given is None:
        texts = [chat.get(key) for key in _QUESTIONS] + [
            content for _, content in _turns(_first(chat, TURNS))
        ]
        given = [path for content in texts for path in _paths_in(content)]
    paths = [each.get("path") if isinstance(each, dict) else each for each in _listed(given)]
    if not all(isinstance(path, str) and not path.startswith("data:") for path in paths):
        raise InputError("an image must be given as its path or address.")
    return tuple(dict.fromkeys(filter(None, (str(path).strip() for path in paths))))


def _paths_in(content: Any) -> Iterator[Any]:
    for part in _listed(content):
        if isinstance(part, str):
            yield from _PATH_IN_TEXT.findall(part)
        elif isinstance(part, dict) and (image := _first(part, ("image", "image_url", "url", "path"))):
            yield image.get("url") if isinstance(image, dict) else image


def _answers(chat: Mapping[str, Any]) -> list[str]:
    history = _listed(chat.get("history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("its history must be a list of pairs, each a question and its answer.")
    answers = [_caption(answer) for _, answer in history] + answers_in(_first(chat, TURNS))
    if (own := _first(chat, _ANSWERS)) is None:
        return answers
    return answers + (answers_in(own) if isinstance(own, list | dict) else [_caption(own)])


def _turns(turns: Any) -> Iterator[tuple[str, Any]]:
    """Who speaks, and what they say. A turn names its speaker, or has a field for each."""
    for given in _listed(turns):
        if not isinstance(given, dict):
            raise InputError("a turn of the chat must be an object, such as {'from': 'gpt', 'value': '...'}.")
        turn = {key.strip().lower(): value for key, value in given.items()}
        if (speaker := _first(turn, ("from", "role"))) is None:
            said = [(key, value) for key, value in turn.items() if key in (*_ASKING, *_ANSWERING)]
        elif turn.keys() & {"value", "content"}:
            said = [(str(speaker).strip().lower(), _first(turn, ("value", "content")))]
        else:
            said = []
        if not said:
            held = ", ".join(key for key, value in given.items() if value is not None) or "nothing"
            raise InputError(f"a turn needs 'from' and 'value', or 'role' and 'content'. It has: {held}.")
        if said[0][0] not in (*_ASKING, *_ANSWERING):
            raise InputError(
                f"the speaker '{said[0][0][:40]}' is unknown. Call the one who answers gpt or assistant."
            )
        # ms-swift marks so an answer that must not be learnt.
        yield from (each for each in said if turn.get("loss") is not False or each[0] in _ASKING)


def _caption(content: Any) -> str:
    parts = [part.get("text") if isinstance(part, dict) else part for part in _listed(content)]
    if any(isinstance(part, list | dict) for part in parts):
        raise InputError("an answer must be text.")
    return answer_in(_NO_CAPTION.sub("", " ".join(str(part) for part in parts if part is not None)))


def _first(record: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _listed(value: Any) -> list[Any]:
    """Ray Data gives a list as a NumPy array."""
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        return [] if value is None else [value]
    return list(value)
