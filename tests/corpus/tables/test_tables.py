import csv
import gzip
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.tables import rows
from raycap.corpus.tables.labels import TASKS, read_captions, read_names, read_table, tasks_in
from raycap.corpus.tables.rows import Held
from raycap.errors import InputError
from tests.corpus.reading import read_concepts

CONCEPTS = {"007": ["C1", "C22"], "b": [], "c.1": ["C3"]}


def saved(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "ID,CUIs\n007,C1;C22\nb,\nc.1,C3\n",
        "\ufeffid,cuis\r\n007,c1;c22\r\nb\r\nc.1,C3",
        "ID\tCuis\r007\tC1;C22\rb\t\rc.1\tC3\r",
        'ID;CUIs\n007;"C1;C22"\nb;\nc.1;C3\n',
        "ID;CUIs\n007;C1;C22\nb;\nc.1;C3\n",
        'Concepts, "final"\n\n ID , CUIs \n 007.JPG , C1 ; C22 ;C1;\n\n,\nb.png, \nc.1,C3\n,\n',
        '"CUIs","note","ID",\n"C1;C22",x,007,\n,,b,\nC3,,c.1,\n',
        "007|C1;C22\r\nb|\r\nc.1|C3\r\n",
        "ID|cuis\n007|C1;C22\nb|\nc.1|C3\n",
        "sep=;\nImage ID;Concepts\n007.dcm;['C1', 'C22']\nb;[]\nc.1;['C3']\n",
        '"Seen, or not",ID,CUIs\nx,007,C1;C22\nx,b,\nx,c.1,C3\n',
    ],
)
def test_concepts_as_people_save_them(tmp_path, text):
    assert read_concepts(saved(tmp_path, text)) == CONCEPTS


def test_gzip(tmp_path):
    path = saved(tmp_path, gzip.compress(b"ID,CUIs\n007,C1;C22\nb,\nc.1,C3\n"), "table.csv.gz")
    assert read_concepts(path) == CONCEPTS


@given(
    st.dictionaries(
        st.text("ab01_", min_size=1, max_size=5),
        st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=30),
        max_size=6,
    ),
    st.sampled_from(",;\t"),
)
def test_any_caption_comes_back_as_written(tmp_path_factory, captions, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("ID", "Caption"), *captions.items()])
    assert read_captions(saved(tmp_path_factory.mktemp("table"), text.getvalue())) == captions


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_captions, "ID,Caption\na,one, two\n", "line 2: 3 fields"),
        (read_captions, 'ID,Caption\na,"open\nb,two\n', "line 2: .*quote"),
        (read_captions, 'ID,Caption\na,"x\ny"\na.jpg,two\n', "line 4: the ID a is on line 2"),
        (read_captions, "ID,Caption\n,one\n", "line 2: the ID is empty"),
        (read_captions, "ID,Caption\na\tone\n", "line 2: .*separator"),
        (read_captions, "ID,Caption\na,one\nTotal: 1 row\n", "line 3: .*separator"),
        (read_captions, "ID,Caption\na\u200b,one\n", "line 2: .*invisible"),
        (read_captions, "a,one\n", "no header"),
        (read_captions, "", "no header"),
        (read_captions, "ID,Caption,caption\na,b,c\n", "two columns"),
        (read_captions, "ID,Caption\na,é\n".encode("cp1252"), "not UTF-8"),
        (read_captions, "ID,Caption\n".encode("utf-16"), "not UTF-8"),
        (read_captions, "ID,Caption\n".encode("utf-16-le"), "not UTF-8"),
        (read_captions, "a|one\nb two\n", "line 2: this row lacks the"),
        pytest.param(read_captions, f"ID,Caption\na,{'x' * 131_073}\n", "line 2: .*131,072 char", id="long"),
        pytest.param(read_captions, f"a|{'x' * 131_073}\n", "line 1: .*131,072 char", id="long, piped"),
        (read_concepts, "ID,CUIs\na,C1;nan\n", "line 2: 'NAN' is not a CUI"),
    ],
)
def test_a_faulty_table_names_the_cause(tmp_path, read, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content))


def test_the_real_tables_load_whole(shared):
    tables = shared / "data/rocov2-tables"
    concepts = [read_concepts(tables / f"{split}_concepts.csv.gz") for split in ("train", "valid", "test")]
    assert [len(table) for table in concepts] == [59_962, 9_904, 9_927]
    assert len(read_captions(tables / "test_captions.csv.gz")) == 9_927
    assert read_names(tables / "cui_mapping.csv")["C0000726"] == "Abdomen"
    corpus = open_corpus(tables)
    for name, split in corpus.splits.items():
        for kind, read in (
            ("concepts", split.concepts),
            ("concepts_manual", split.manual),
            ("captions", split.captions),
        ):
            if read is not None:
                with gzip.open(tables / f"{name}_{kind}.csv.gz", "rt", encoding="utf-8", newline="") as file:
                    expected = dict(list(csv.reader(file))[1:])
                assert {
                    key: each if kind == "captions" else ";".join(each) for key, each in read.items()
                } == expected
    assert [len(split.manual) for split in corpus.splits.values()] == [59_962, 9_904, 9_927]
    assert len(corpus.splits["valid"].captions) == 9_904


def test_a_2023_caption_submission_keeps_its_quotes_and_bars(tmp_path):
    path = saved(tmp_path, 'a|"Target" sign, left|right\nb|C1 vertebra\n')
    assert tasks_in(path) == ["captions"]
    assert read_captions(path) == {"a": '"Target" sign, left|right', "b": "C1 vertebra"}


def test_names_with_no_header(tmp_path):
    assert read_names(saved(tmp_path, "C1\tLung, left\r\nc2\tName\r\n")) == {"C1": "Lung, left", "C2": "Name"}


@given(
    labels=st.dictionaries(
        st.text("ab01_", min_size=1, max_size=5),
        st.tuples(
            st.text('ab ,;\t"|\né=', max_size=12), st.lists(st.sampled_from(["C1", "C02", "C3"]), unique=True)
        ),
        max_size=6,
    ),
    random=st.randoms(use_true_random=False),
)
def test_any_mix_of_variants_gives_the_clean_table_and_its_lines(labels, random):
    def spelled(word):
        return (
            random.choice(["", " "])
            + random.choice([word, word.upper(), word.lower()])
            + random.choice(["", " "])
        )

    text, order, lines = io.StringIO(), random.sample(range(4), 4), []
    writer = csv.writer(
        text,
        delimiter=random.choice(",;\t"),
        lineterminator=random.choice(["\n", "\r\n"]),
        quoting=random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows(random.choice([[], [["Labels, final"], []]]))
    writer.writerow([spelled(("ID", "Caption", "CUIs", "Note")[at]) for at in order])
    for key, (caption, cuis) in labels.items():
        writer.writerows(random.choice([[], [[]], [[""] * 4]]))
        lines.append(text.getvalue().count("\n") + 1)
        fields = (key + random.choice(["", ".jpg", ".PNG "]), caption, ";".join(map(spelled, cuis)), "x")
        writer.writerow([fields[at] for at in order])
    content = text.getvalue().encode(random.choice(["utf-8", "utf-8-sig"]))
    table = read_table(
        random.choice([Held("t.csv", content), Held("t.csv.gz", gzip.compress(content))]), TASKS
    )
    assert {
        key: (table.values["captions"][key], table.values["concepts"][key]) for key in table.origin.ids
    } == labels
    assert list(table.origin.lines) == lines


@given(
    st.sampled_from([b"", b"ID,Caption\n", b"id;cuis\r", b"a|"]),
    st.lists(
        st.sampled_from([*(bytes([each]) for each in b'a,;|"\t\n\r\0\xff '), b"C1", b"id"]), max_size=30
    ),
    st.sampled_from(["t.csv", "t.csv.gz", "t.parquet"]),
)
def test_any_bytes_give_a_table_or_a_message_that_names_the_file(start, pieces, name):
    try:
        table = read_table(Held(name, start + b"".join(pieces)), TASKS)
    except InputError as error:
        assert name in str(error)
    else:
        assert all(list(column) == table.origin.ids for column in table.values.values())


def test_a_damaged_gzip_names_the_file(tmp_path):
    whole = gzip.compress(b"ID,Caption\n" + b"a,one\n")
    for content in (whole[:-12], whole[:10] + b"\xff" * 20):
        with pytest.raises(InputError, match=r"Cannot read .*t\.csv\.gz"):
            read_captions(saved(tmp_path, content, "t.csv.gz"))


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (b"x", "a row has more than"),
        (b"," * 999 + b'"\n"', "a row has more than"),
        (b"\n", "limit of 5,000 lines"),
        (b" " * 999 + b"\n", "2,000,000 characters"),
    ],
    ids=["one line", "one row", "empty lines", "long lines"],
)
def test_a_gzip_bomb_is_refused_in_little_memory(tmp_path, monkeypatch, unit, message):
    monkeypatch.setattr(rows, "MAX_LINES", 5000)
    monkeypatch.setattr(rows, "MAX_CHARACTERS", 2_000_000)
    bomb = gzip.compress(b"ID,Caption\n") + gzip.compress(unit * (2**22 // len(unit))) * 1000
    path = saved(tmp_path, bomb, "t.csv.gz")
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        read_captions(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
