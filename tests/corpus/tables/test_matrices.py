import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from raycap.corpus.tables.matrices import read_matrix
from raycap.errors import InputError

EXPECTED = (["007", "b"], ["C1", "C2"], [[0.5, 0.125], [1, -2]])


def read(path):
    matrix = read_matrix(path)
    return matrix.rows, matrix.columns, matrix.values.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "ID,C1,C2\n007,0.5,1.25e-1\nb,1,-2\n",
        "\ufeffScores, final\r\n\r\nid;C1;C2;\r\n007;0,5;0,125;\r\n;;;\r\nb;1;-2;",
        '"","C1","C2"\n"007",0.5,0.125\n"b",1,-2\n',
        "C1\tID\tC2\n0.5\t007\t0.125\n1\tb\t-2\n",
        "C1,C2,ID\n0.5,0.125,007\n1,-2,b\n",
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    assert read(tmp_path / "scores.csv") == EXPECTED


def test_parquet_and_npz(tmp_path):
    parquet.write_table(
        pa.table({"C1": [0.5, 1], "C2": [0.125, -2], "ID": EXPECTED[0]}), tmp_path / "scores.parquet"
    )
    np.savez(tmp_path / "scores.npz", ids=EXPECTED[0], cuis=EXPECTED[1], scores=EXPECTED[2])
    assert read(tmp_path / "scores.parquet") == read(tmp_path / "scores.npz") == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "ID,C1,C2\na,1,2\nb,1\n", "line 3: expected a name and 2 numbers"),
        ("a.csv", "ID,C1,C2\na,1,2\nb,0,5,1\n", "line 3"),
        ("a.csv", "ID,C1\na,1\nb,nan\n", "no finite number for b and C1"),
        ("a.csv", "ID,C1\n", "no finite|no header|0 row names"),
        ("a.npz", "text", "plain arrays"),
        ("a.parquet", "text", "Cannot read"),
    ],
)
def test_a_faulty_matrix_names_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_matrix(tmp_path / name)
