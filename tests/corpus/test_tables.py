import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.corpus.tables import read_captions, read_concepts, read_names
from raycap.errors import InputError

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
