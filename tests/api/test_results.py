"""What a run and a prediction leave to be read, and what they say."""

import shutil

import numpy as np
import pytest
from pyarrow import parquet
from transformers import AutoTokenizer

import raycap
from raycap.corpus.submissions import caption_of
from raycap.corpus.tables.labels import read_captions
from tests.cli.test_commands import as_json, invoke
from tests.predicting.trained import TAGGER, TAGGING, submission, submitted_rows


def table_of(folder):
    return {row["ID"]: row for row in parquet.read_table(folder / "predictions.parquet").to_pylist()}


def test_the_table_of_predictions_has_the_submissions_rows(trained):
    rows = table_of(trained[0])
    assert {key: (row["caption"], ";".join(row["concepts"])) for key, row in rows.items()} == submitted_rows(
        trained[0]
    )
    for row in rows.values():
        assert len(row["names"]) == len(row["probabilities"]) == len(row["concepts"])
        assert len(row["candidates"]) == 2


def test_captions_keep_their_scores_and_those_cut_off_are_counted(trained, new_files):
    run, outcome = trained
    stored, records = table_of(run), raycap.load(run).predict(new_files)
    n_best = {row["ID"]: row["scores"] for row in raycap.read_rows(run, "captions").to_pylist()}
    for record in records:
        scores = [each.score for each in record.candidates]
        assert scores == sorted(scores, reverse=True) == pytest.approx(stored[record.id]["scores"], abs=1e-4)
        assert scores == pytest.approx(n_best[record.id], abs=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(next(run.glob("steps/tiny_instructblip-*/model")))
    long = [each.id for each in records if len(tokenizer.tokenize(each.caption)) >= 16]
    assert len(long) > 0 and long == [each.id for each in records if each.warnings]
    assert f"{len(long)} of 24 captions reached `max_tokens`" in outcome["warnings"][-1]


def test_any_steps_rows_come_as_a_table(trained):
    run, outcome = trained
    scores, tags = raycap.read_rows(run, "scores"), raycap.read_rows(run, "tags")
    limits = dict(zip(scores.column_names[1:], np.float32(outcome["thresholds"]["tags"]), strict=True))
    for row, chosen in zip(scores.to_pylist(), tags["concepts"].to_pylist(), strict=True):
        assert {cui for cui in limits if row[cui] >= limits[cui]} == set(chosen)
    assert raycap.read_rows(run, "features", "train").num_rows == 101
    assert raycap.read_rows(run, "pixels", "train")["pixels"].type.shape == [32, 32, 3]
    assert raycap.read_rows(run, "similar")["neighbours"][0][0]["id"].as_py().startswith("phantom_train")
    per_image = raycap.read_rows(run, "captions:score")["rouge1"].to_numpy()
    assert per_image.mean() == pytest.approx(outcome["metrics"]["test"]["rouge1"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": "score"}, "Did you mean 'scores'"),
        ({"step": "captions", "split": "train"}, "applied to test, and not to 'train'"),
        ({"step": "pixels", "split": "train", "max_bytes": 1000}, "raise max_bytes"),
    ],
)
def test_rows_that_cannot_be_given_are_refused(trained, arguments, message):
    with pytest.raises(raycap.InputError, match=message):
        raycap.read_rows(trained[0], **arguments)


def test_predict_takes_files_beside_folders_and_warns_of_formulas(trained, new_files, tmp_path, direct):
    (folder := tmp_path / "folder").mkdir()
    shutil.copy(new_files[0], folder)
    shutil.copy(new_files[1], tmp_path / "=1+1.png")
    (tmp_path / "broken.png").write_bytes(b"")
    given = [tmp_path / "=1+1.png", folder, tmp_path / "broken.png", new_files[2], new_files[2]]
    outcome = as_json("predict", trained[0], *given, "--out", tmp_path / "out")
    expected = submitted_rows(trained[0])
    assert submitted_rows(tmp_path / "out") == {
        "=1+1": expected[new_files[1].stem],
        "broken": ("Radiology image.", ""),
        **{file.stem: expected[file.stem] for file in (new_files[0], new_files[2])},
    }
    rows, theirs = table_of(tmp_path / "out"), table_of(trained[0])[new_files[1].stem]
    assert rows["broken"]["error"] == "empty file"
    assert rows["=1+1"]["names"] == theirs["names"]
    assert rows["=1+1"]["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-5)
    warning = outcome["warnings"][-1]
    assert "1 of the IDs as formulas: =1+1" in warning
    refusal = as_json("predict", trained[0], folder, new_files[0], "--out", tmp_path / "out", status=2)
    assert f"Two images have the ID {new_files[0].stem}" in refusal["error"]
    assert not (tmp_path / "out/predictions.parquet").exists()


def test_files_with_one_stem_go_by_their_paths(new_files, tmp_path):
    from raycap.job.new_images import new_images

    for patient in "ab":
        (tmp_path / patient).mkdir()
        shutil.copy(new_files[0], tmp_path / patient / "1.png")
    assert new_images(list(tmp_path.glob("*/1.png")), None).splits["new"].ids == ["a/1", "b/1"]


def test_empty_captions_are_counted_and_control_characters_never_submitted(phantoms, tmp_path, direct):
    ids = [file.stem for file in sorted((phantoms / "test").iterdir())]
    texts = ["", "\x07", "chest\x1b\x9b film", *["a scan"] * 21]
    (file := tmp_path / "theirs.csv").write_text(
        "\n".join(["ID,Caption", *map(",".join, zip(ids, texts, strict=True))])
    )
    job = {"score_on": ["test"], "steps": {"theirs": {"use": "import_captions", "files": [str(file)]}}}
    blind, shuffled, warning = raycap.run(job, data=phantoms, out=tmp_path / "run")["warnings"]
    assert "scores below the blind baseline" in blind and "on shuffled images" in shuffled
    assert "wrote nothing for 2 of 24 images" in warning
    written = submission(tmp_path / "run", "captions")
    assert [written[key] for key in ids[:3]] == ["Radiology image.", "Radiology image.", "chest film"]
    assert caption_of(["\x00=A1 \ud800"]) == " =A1"


def test_validating_on_training_images_is_told():
    from raycap.job.cautions import of_job
    from raycap.job.graph import build_graph
    from raycap.job.spec.schema import validate

    def cautions(**train):
        steps = {"pixels": TAGGING["pixels"], "all": {"use": "split", "valid": 0}}
        steps["tagger"] = TAGGER | {"split": "all", "train": train}
        return list(of_job(build_graph(validate({"steps": steps}))))

    assert "misleads early stopping and `keep: best` and the `plateau` schedule" in cautions()[0]
    assert cautions(patience=None, keep="last", schedule="cosine") == []


def test_the_closing_lines_give_the_thresholds(trained, capsys):
    from raycap.cli.shared.run_tables import show

    show(trained[1], False)
    printed = capsys.readouterr().out
    assert f"near_tags: threshold {trained[1]['thresholds']['near_tags']:.4f}" in printed
    assert "tags: a threshold for each of" in printed


def test_overrides_as_a_list_are_told():
    with pytest.raises(raycap.InputError, match="overrides maps settings to values"):
        raycap.run("demo", overrides=["captions.beams=5"])


def test_the_version_and_the_short_help():
    assert invoke("--version").stdout == f"raycap {raycap.__version__}\n"
    for shown in (invoke("-h").stdout, invoke("run", "-h").stdout):
        assert "--help" in shown and "bool" not in shown


def test_captions_that_are_cut_in_training_are_counted(phantoms, tiny, tmp_path, direct, capsys):
    steps = {
        "pixels": TAGGING["pixels"],
        "base": {"use": "instructblip", "model": tiny["t5"].name},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captioner": {"use": "train_captioner", "features": "vision", "train": {"epochs": 1}},
    }
    tokenizer = AutoTokenizer.from_pretrained(tiny["t5"].name)
    captions = read_captions(phantoms / "train_captions.csv").values()
    lengths = sorted(len(tokenizer(each, add_special_tokens=False).input_ids) + 1 for each in captions)
    steps["captioner"]["max_tokens"] = limit = lengths[50]
    (warning,) = raycap.run({"device": "cpu", "steps": steps}, data=phantoms, out=tmp_path)["warnings"]
    assert f"{sum(each > limit for each in lengths)} of 101 training captions are over" in warning
    assert capsys.readouterr().err.count(warning) == 2
