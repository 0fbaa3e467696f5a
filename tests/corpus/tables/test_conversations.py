import json

import pandas as pd
import pytest

from raycap.api.given_tables import as_place
from raycap.corpus.corpus import content_of
from raycap.corpus.layouts.discover import open_corpus
from raycap.errors import InputError
from tests.corpus.saving import parquet, png, saved

ASK = "<image>\nWhat does this show?"
CAPTIONS = {f"scan{n}.png": f"A lesion of {n} mm." for n in range(5)}


def turns(*texts, keys=("from", "value"), speakers=("human", "gpt")):
    return [dict(zip(keys, (speakers[n % 2], text), strict=True)) for n, text in enumerate(texts)]


def messages(*texts):
    return turns(*texts, keys=("role", "content"), speakers=("user", "assistant"))


def llava(path, caption):
    return {"id": f"record of {path}", "image": path, "conversations": turns(ASK, caption)}


FORMS = {
    "llava": llava,
    "sharegpt": lambda path, caption: {
        "conversations": turns(ASK, caption),
        "images": [path],
        "system": "Hi",
    },
    "messages": lambda path, caption: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *messages(ASK, f"<think>Hm.</think>\n{caption}"),
        ],
        "images": [{"bytes": None, "path": path}],
    },
    "parts": lambda path, caption: {
        "messages": messages(
            [{"type": "image_url", "image_url": {"url": path}}, {"type": "text", "text": ASK}],
            [{"type": "text", "text": caption}],
        )
    },
    "llava-med": lambda path, caption: {"image": path, "conversatons": turns(ASK, caption)},
    "greeting": lambda path, caption: {"image": path, "conversations": turns("Hi", "Hello.", ASK, caption)},
    "no loss": lambda path, caption: {
        "messages": [
            {"role": "assistant", "content": "Wrong.", "loss": False},
            *messages("Again.", f"<unused94>thought\nHm.<unused95><answer>{caption}</answer>"),
        ],
        "images": [path],
    },
    "alpaca": lambda path, caption: {"instruction": ASK, "input": "", "output": caption, "images": [path]},
    "query": lambda path, caption: {"query": f"<img>{path}</img>What is it?", "response": caption},
    "history": lambda path, caption: {
        "query": "Sure?",
        "response": "Yes.",
        "history": [[ASK, caption]],
        "images": path,
    },
    "pairs": lambda path, caption: {"conversation": [{"human": ASK, "assistant": caption}], "images": [path]},
    "preference": lambda path, caption: {
        "conversations": turns(ASK),
        "chosen": {"from": "gpt", "value": caption},
        "rejected": {"from": "gpt", "value": "No idea."},
        "images": [path],
    },
}


def written(folder, records, name="data.json", images="images"):
    text = "\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records)
    return saved(folder, {name: text} | {f"{images}/{path}": png(n) for n, path in enumerate(CAPTIONS)})


def captions_by_image(corpus):
    return {
        tuple(content_of(corpus.fs, file) for file in split.images_of(key)): split.captions[key]
        for split in corpus.splits.values()
        for key in split.ids
    }


EXPECTED = {(png(n),): caption for n, caption in enumerate(CAPTIONS.values())}


@pytest.mark.parametrize("form", FORMS)
def test_the_first_answer_is_the_caption_whether_the_folder_or_the_file_is_given(form, tmp_path):
    written(tmp_path, [FORMS[form](*each) for each in CAPTIONS.items()], "data.jsonl")
    for place in (tmp_path, tmp_path / "data.jsonl"):
        corpus = open_corpus(place)
        assert captions_by_image(corpus) == EXPECTED
        assert not any(split.concepts or split.views for split in corpus.splits.values())


@pytest.mark.parametrize(
    ("images", "prefix"), [("images", ""), ("scans", "scans/"), ("scans", "/far/away/scans/")]
)
def test_a_file_named_for_a_split_is_that_split(images, prefix, tmp_path):
    records = [llava(prefix + path, caption) for path, caption in CAPTIONS.items()]
    corpus = open_corpus(written(tmp_path, records, "train.json", images))
    assert list(corpus.splits) == ["train"] and captions_by_image(corpus) == EXPECTED


def test_a_column_of_turns_gives_the_captions_of_a_table_in_memory(tmp_path):
    table = pd.DataFrame(
        {"images": [image], "messages": messages(ASK, text)} for (image,), text in EXPECTED.items()
    )
    with as_place(table, tmp_path) as place:
        assert captions_by_image(open_corpus(place)) == EXPECTED


def test_what_is_left_out_is_counted(tmp_path):
    records = [llava(*each) | {"label": True} for each in CAPTIONS.items()]
    records[0]["conversations"] += turns("Sure?", "Yes.")
    records.insert(0, llava("scan1.png", "Wrong.") | {"label": False})
    records += [llava("scan2.png", "Again."), {"conversations": turns("Hello", "Hello")}]
    corpus = open_corpus(written(tmp_path, records))
    assert captions_by_image(corpus) == EXPECTED and not corpus.splits["train"].concepts
    for said in ("have no image", "are marked as bad", "are about an image that", "have several answers"):
        assert f"1 records of {tmp_path}/data.json {said}" in " ".join(corpus.notes)


def test_a_record_with_several_images_is_a_study(tmp_path):
    records = [llava("scan0.png", "One."), llava("scan1.png", "Two.") | {"image": ["scan1.png", "scan2.png"]}]
    written(tmp_path, records)
    for place in (tmp_path, tmp_path / "data.json"):
        assert captions_by_image(open_corpus(place)) == {(png(0),): "One.", (png(1), png(2)): "Two."}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conversations": turns(ASK, "A", speakers=("human", "doctor"))}, "the speaker 'doctor' is unknown"),
        ({"conversations": [{"from": "gpt", "text": "A"}]}, "a turn needs 'from' and 'value'"),
        ({"conversations": "A"}, "a turn of the chat must be an object"),
        ({"image": "data:image/png;base64,AAAA"}, "an image must be given as its path"),
        ({"history": ["A"]}, "its history must be a list of pairs"),
    ],
)
def test_a_record_that_is_not_understood_is_named(change, message, tmp_path):
    written(tmp_path, [llava("scan0.png", "One."), llava("scan1.png", "Two.") | change])
    with pytest.raises(InputError, match=f"data.json, record 2: {message}"):
        open_corpus(tmp_path / "data.json")
    assert message in " ".join(open_corpus(tmp_path).notes)


@pytest.mark.parametrize("holds_images", [True, False])
def test_a_column_of_turns_gives_the_captions_of_a_parquet_file(tmp_path, holds_images):
    images = [image for (image,) in EXPECTED] if holds_images else list(CAPTIONS)
    chats = parquet({"image": images, "conversations": [turns(ASK, text) for text in CAPTIONS.values()]})
    pictures = {} if holds_images else {path: png(n) for n, path in enumerate(CAPTIONS)}
    assert captions_by_image(open_corpus(saved(tmp_path, pictures | {"d.parquet": chats}))) == EXPECTED
