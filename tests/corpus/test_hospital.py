"""A hospital's export, from `check` to `predict`."""

import raycap
from raycap.job.spec.files import overridden
from tests.cli.test_commands import invoke
from tests.hospital import LABELS, write_hospital
from tests.main_job import main_job
from tests.predicting.trained import submitted_rows

SETTINGS = {
    "columns": {"group": "MRN", "sections": ["Impression"]},
    "pixels.size": 32,
    "base.size": 32,
    "base.width": 32,
    "tagger.train.epochs": 8,
    "tagger.train.batch_size": 16,
    "captioner.train.epochs": 16,
    "captioner.train.batch_size": 16,
    "captioner.train.learning_rate": 4e-3,
}


def test_a_finding_in_one_image_of_a_study_reaches_its_labels_and_its_caption(tmp_path, direct):
    write_hospital(archive := tmp_path / "archive", 160)
    checked = invoke("check", archive, "--column", "group=MRN", "--column", "sections=Impression")
    assert checked.exit_code == 0, checked.output
    raycap.run(overridden(main_job(), SETTINGS), data=archive, out=tmp_path / "run")

    studies = write_hospital(new := tmp_path / "new", 32, seed=1, labelled=False)
    raycap.predict(tmp_path / "run", new, out=tmp_path / "predicted")
    rows = submitted_rows(tmp_path / "predicted")
    assert rows.keys() == studies.keys()
    # Those that only a later image shows cannot be found by a model that reads the first.
    hidden = [(key, label) for key, study in studies.items() for label, at in study.shown_in.items() if at]
    absent = [
        (key, label) for key, study in studies.items() for label in LABELS if label not in study.shown_in
    ]
    assert len(hidden) >= 10
    for column in (0, 1):
        found, invented = (
            sum(label.lower() in rows[key][column].lower() for key, label in pairs) / len(pairs)
            for pairs in (hidden, absent)
        )
        assert found >= 0.9 and invented <= (0.1, 0.4)[column]

    raycap.export(tmp_path / "run", out=tmp_path / "export")
    raycap.predict(tmp_path / "export", new, out=tmp_path / "exported")
    assert submitted_rows(tmp_path / "exported") == rows
    # The first study has a structured report among its files.
    (record,) = raycap.load(tmp_path / "export").predict([sorted(new.glob("pacs/*/ACC10000/*/IM0001"))])
    assert (record.caption, ";".join(record.concepts)) == rows["ACC10000"]
