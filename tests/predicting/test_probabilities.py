"""Every label's probability, whether the label was chosen or not."""

import pytest

import raycap
from tests.api.test_results import table_of
from tests.cli.test_commands import as_json


def by_id(folder, step):
    return {row.pop("ID"): row for row in raycap.read_rows(folder, step).to_pylist()}


@pytest.fixture(scope="module")
def expected(trained):
    """The submitted step is a vote, so they are the means of its members' stored scores."""
    tagger, near = by_id(trained[0], "scores"), by_id(trained[0], "near")
    return {
        key: pytest.approx({label: (row[label] + near[key][label]) / 2 for label in row}, abs=1e-5)
        for key, row in tagger.items()
    }


def test_a_run_predict_and_load_give_them_all(trained, expected, new_files, tmp_path, direct):
    assert {key: row["all_probabilities"] for key, row in table_of(trained[0]).items()} == expected
    (broken := tmp_path / "broken.png").write_bytes(b"")
    raycap.predict(trained[0], [*new_files[:3], broken], out=tmp_path / "out", progress=False)
    rows, scores = table_of(tmp_path / "out"), by_id(tmp_path / "out", "scores")
    assert rows["broken"]["all_probabilities"] is None and len(scores) == 3
    for record in raycap.load(trained[0]).predict(new_files[:3]):
        assert len(record.probabilities) > len(record.concepts)
        assert record.as_dict()["probabilities"] == expected[record.id]
        assert rows[record.id]["all_probabilities"] == expected[record.id]
        assert scores[record.id] == pytest.approx(by_id(trained[0], "scores")[record.id], abs=1e-5)


def test_with_many_labels_they_come_on_request(trained, expected, new_files, tmp_path, direct, monkeypatch):
    monkeypatch.setattr("raycap.job.predictions.FEW_LABELS", 2)
    file = new_files[0]
    as_json("predict", trained[0], file, "--out", tmp_path)
    assert "all_probabilities" not in table_of(tmp_path)[file.stem]
    assert raycap.load(trained[0]).predict([file])[0].probabilities == {}

    as_json("predict", trained[0], file, "--out", tmp_path, "--all-probabilities")
    assert table_of(tmp_path)[file.stem]["all_probabilities"] == expected[file.stem]
    assert raycap.read_rows(tmp_path, "scores").num_rows == 1
    (record,) = raycap.load(trained[0], all_probabilities=True).predict([file])
    assert record.probabilities == expected[file.stem]
