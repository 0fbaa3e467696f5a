"""A finished run is scored on another corpus, by patient and by subgroup."""

import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy import stats
from sklearn import metrics as sklearn

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.errors import InputError
from raycap.job.evidence.subgroups import groups_of
from raycap.metrics.scoring import interval_of
from tests.cli.test_commands import invoke
from tests.direct import without_ray
from tests.evaluating.sites import JOB, LABELS, write_site, write_table
from tests.hospital import write_hospital
from tests.report.browser import ALWAYS, check_in_browser

THEIRS = ("lung_nodule", "Pleural fluid")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("sites")
    write_site(home / "first", 60, 1)
    with without_ray():
        raycap.run(JOB, data=home / "first", out=home / "run", progress=False)
    return home


@pytest.fixture(scope="module")
def second(home):
    """It lacks Fracture, has a label of its own, and is unsure of some cells."""
    rows = write_site(home / "second", 36, 2, THEIRS, noise=75)
    for number, row in enumerate(rows):
        row |= {"Hernia": number % 2} | ({"lung_nodule": -1} if number % 7 == 0 else {})
    write_table(home / "second", rows)
    options = ("--by", "Sex", "--by", "manufacturer", "--by", "Age", "--label", "Pleural fluid=effusion")
    with without_ray():
        result = invoke(
            "evaluate", home / "run", "--data", home / "second", "--out", home / "there", *options, "--json"
        )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), rows


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def evaluate(home, data, out, **options):
    return raycap.evaluate(home / "run", data=data, out=out, progress=False, **options)


@pytest.mark.parametrize("is_copied", [False, True])
def test_the_runs_own_test_split_gives_its_scores_exactly(home, is_copied, tmp_path, direct):
    own, data = metrics_in(home / "run"), tmp_path / "copy" if is_copied else home / "first"
    if is_copied:
        ids = raycap.read_rows(home / "run", "concepts")["ID"].to_pylist()
        with (home / "first/all.csv").open() as file:
            write_table(data, [row for row in csv.DictReader(file) if row["ID"] in ids][::-1])
        for key in ids:
            shutil.copy(home / f"first/{key}.dcm", data)
    outcome = evaluate(home, data, tmp_path / "out", split=None if is_copied else "test")
    found = outcome["metrics"]
    assert found.items() <= metrics_in(tmp_path / "out").items()
    assert 0.5 < found["test"]["macro_auroc"] < 1
    assert (found["test"], found["subgroups"]) == (own["test"], own["subgroups"])
    assert found["run"]["scores"] == own["test"]
    for key in ("labels", "operating_points"):
        assert found[key]["test"] == own[key]["test"]
    for step in ("concepts", "captions"):
        assert found["intervals"][step]["test"] == own["intervals"][step]["test"]
        assert found["controls"][step]["test"] == own["controls"][step]["test"]
        assert found["blind"][step]["scores"]["test"] == own["blind"][step]["scores"]["test"]
        name = f"{step}/submission.csv"
        assert (tmp_path / "out" / name).read_bytes() == (home / "run" / name).read_bytes()
    assert found["overlap"] == {"pictures": {}, "patients": {}}


def test_a_second_sites_figures_are_scikit_learns(home, second):
    outcome, rows = second
    found = parquet.read_table(home / "there/predictions.parquet").to_pylist()
    predicted = {row["ID"]: row for row in found}

    def expected(kept, theirs, ours):
        known = [row for row in kept if row[theirs] >= 0]
        true, chosen = (
            [row[theirs] for row in known],
            [ours in predicted[row["ID"]]["concepts"] for row in known],
        )
        return {
            "sensitivity": sklearn.recall_score(true, chosen),
            "specificity": sklearn.recall_score(true, chosen, pos_label=0),
            "ppv": sklearn.precision_score(true, chosen),
            "npv": sklearn.precision_score(true, chosen, pos_label=0),
            "f1": sklearn.f1_score(true, chosen),
            "auroc": sklearn.roc_auc_score(
                true, [predicted[row["ID"]]["all_probabilities"][ours] for row in known]
            ),
        }

    whole = outcome["metrics"]["test"] | {"labels": outcome["metrics"]["operating_points"]["test"]}
    women = [row for row in rows if row["Sex"] == "F"]
    for kept, scores in ((rows, whole), (women, outcome["subgroups"]["Sex"]["F"])):
        each = {ours: expected(kept, theirs, ours) for theirs, ours in zip(THEIRS, LABELS, strict=False)}
        assert scores["labels"].keys() == each.keys()
        for name in ("f1", "auroc"):
            assert scores[f"macro_{name}"] == pytest.approx(np.mean([own.pop(name) for own in each.values()]))
        for label, own in each.items():
            assert {name: scores["labels"][label][name] for name in own} == pytest.approx(own)
    assert outcome["metrics"]["label_names"] == {
        "renamed": {"Pleural fluid": "Effusion", "lung_nodule": "Lung Nodule"},
        "only_in_corpus": ["Hernia"],
        "only_in_run": ["Fracture"],
        "left_out": ["Hernia"],
        "unknown": ["Fracture"],
    }
    assert outcome["thresholds"] == {"concepts": threshold_of(home / "run")}


def threshold_of(run):
    fit = json.loads((run / "run.json").read_text())["steps"]["concepts"]["fit"]
    return json.loads((run / "steps" / fit / "result.json").read_text())["facts"]["threshold"]


def test_subgroups_have_their_sizes_and_a_small_one_has_no_interval(second):
    subgroups = second[0]["subgroups"]
    sizes = {
        value: (each["images"], each["patients"], each["too_small"])
        for value, each in subgroups["manufacturer"].items()
    }
    assert sizes == {"A": (51, 17, False), "B": (51, 17, False), "Rare <b>": (6, 2, True)}
    low, high = subgroups["manufacturer"]["A"]["intervals"]["f1"]
    assert low < subgroups["manufacturer"]["A"]["f1"] < high
    assert set(subgroups["manufacturer"]["Rare <b>"]["intervals"].values()) == {None}
    assert list(subgroups["Age"]) == ["20 to 28", "29 to 37", "38 to 46", "47 to 55"]


def test_intervals_and_the_paired_test_go_by_patient(home, tmp_path):
    rows = [raycap.read_rows(home / "run", f"{step}:score").to_pydict() for step in ("captions", "unused")]
    patients = np.unique([key.rpartition("_")[0] for key in rows[0]["ID"]], return_inverse=True)[1]
    metrics, scores = metrics_in(home / "run"), np.array(rows[0]["rouge1"])
    assert metrics["sizes"]["test"] == {"unit": "image", "images": len(scores), "patients": len(scores) // 3}
    interval = metrics["intervals"]["captions"]["test"]["rouge1"]
    assert interval == pytest.approx(interval_of("rouge1", scores, patients))
    assert np.ptp(interval) > 1.3 * np.ptp(interval_of("rouge1", scores))

    sums = np.bincount(patients, rows[1]["rouge1"] - scores)
    exact = stats.permutation_test((sums,), np.sum, permutation_type="samples", n_resamples=20_000, rng=0)
    test = raycap.compare(home / "run", step_a="captions", step_b="unused")["metrics"]["rouge1"]
    assert (test["patients"], test["p_value"]) == (len(sums), pytest.approx(exact.pvalue, abs=0.02))

    # A run from before patients.parquet has them from its corpus.
    older = shutil.copytree(
        home / "run", tmp_path / "older", ignore=shutil.ignore_patterns("patients.parquet")
    )
    (older / "metrics.json").write_text(json.dumps({key: metrics[key] for key in metrics.keys() - {"sizes"}}))
    assert raycap.compare(older, step_a="captions", step_b="unused")["metrics"]["rouge1"] == test


def test_files_are_compared_by_the_patients_of_their_gold(tmp_path):
    gold = [{"ID": f"i{n}", "PatientID": f"{n // 5:0{n % 2 + 1}}", "CUIs": "C1"} for n in range(20)]
    write_table(tmp_path, gold, "gold.csv")
    for name, cui in (("a.csv", "C2"), ("b.csv", "C1")):
        write_table(tmp_path, [{"ID": row["ID"], "CUIs": cui} for row in gold], name)
    test = raycap.compare(tmp_path / "a.csv", tmp_path / "b.csv", gold=tmp_path / "gold.csv")["metrics"]["f1"]
    assert (test["images"], test["patients"], test["p_value"]) == (20, 4, 2 / 2**4)


def test_it_names_the_pictures_and_patients_that_the_run_has_seen(home, tmp_path, direct):
    trained = raycap.read_rows(home / "run", "embeddings", "train")["ID"][0].as_py()
    rows = write_site(tmp_path / "site", 3, 3)
    shutil.copy(home / f"first/{trained}.dcm", tmp_path / f"site/{rows[0]['ID']}.dcm")
    rows[4]["MRN"] = f"p1-{trained.split('_')[1]}"
    write_table(tmp_path / "site", rows)
    outcome = evaluate(home, tmp_path / "site", tmp_path / "out")
    assert outcome["metrics"]["overlap"] == {"pictures": {"train": 1}, "patients": {"train": 1}}
    assert (tmp_path / "out/overlap.csv").read_text().splitlines()[1:] == [
        f"{rows[0]['ID']},the same picture is in the run's train split",
        f"{rows[4]['ID']},the same patient is in the run's train split",
    ]
    assert sum("overlap.csv" in warning for warning in outcome["warnings"]) == 2


def test_an_export_scores_a_table_as_its_run_does_and_cannot_tell_what_it_has_seen(
    home, second, tmp_path, direct
):
    outcome, rows = second
    raycap.export(home / "run", out=tmp_path / "model", with_training_data=True, progress=False)
    table = pa.Table.from_pylist([row | {"image": str(home / f"second/{row['ID']}.dcm")} for row in rows])
    options = {"labels": {"Pleural fluid": "Effusion"}, "by": ["Sex"], "progress": False}
    metrics = raycap.evaluate(tmp_path / "model", data=table, out=tmp_path / "out", **options)["metrics"]
    assert metrics["operating_points"] == outcome["metrics"]["operating_points"]
    assert metrics["subgroups"]["Sex"]["F"]["rouge1"] == outcome["subgroups"]["Sex"]["F"]["rouge1"]
    assert metrics["overlap"] == {"pictures": None, "patients": None}


def test_a_corpus_with_splits_is_scored_whole_though_they_share_ids_and_it_lacks_a_task(
    home, tmp_path, direct
):
    for seed, split in enumerate(("train", "test"), 4):
        rows = write_site(tmp_path / "site" / split, 2, 4, headers=(), noise=seed)
        (tmp_path / "site" / split / "all.csv").unlink()
        write_table(tmp_path / "site", [row | {"Ward": split} for row in rows], f"{split}.csv")
    outcome = evaluate(home, tmp_path / "site", tmp_path / "out", by=["Ward"])
    assert {name: each["images"] for name, each in outcome["subgroups"]["Ward"].items()} == {
        "test": 6,
        "train": 6,
    }
    assert "train/s4_0_0" in raycap.read_rows(tmp_path / "out", "captions:score")["ID"].to_pylist()
    assert "f1" not in outcome["metrics"]["test"]
    assert "The corpus has no concepts" in (tmp_path / "out/report.html").read_text()


def test_the_report_has_the_evidence_and_can_be_shared_and_compared(home, second):
    sections = (*ALWAYS, "beside", "scores", "subgroups", "operating", "examples", "thresholds")
    text = check_in_browser(home / "there/report.html", sections)
    outcome = second[0]
    assert "108 test images of 36 patients" in text
    assert f"unlike the training images: {outcome['unfamiliar']} of 108 images" in text
    assert all(part in text for part in ("Rare <b>", "too small", "Hernia", "ROC curves", "Calibration"))
    for score in (outcome["metrics"]["run"]["scores"]["macro_auroc"], outcome["subgroups"]["Sex"]["M"]["f1"]):
        assert f"{score:.3f}" in text
    assert invoke("report", home / "there", "--shareable").exit_code == 0
    shared = (home / "there/report-shareable.html").read_text()
    assert "By manufacturer" in shared and "Rare" not in shared and "s2_1" not in shared
    compared = raycap.compare(home / "there", home / "there", page=home / "same.html")
    assert compared["metrics"]["macro_auroc"]["patients"] == 36


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["Ward"]}, "no column 'Ward'.*The columns are: ID, MRN, Report, Sex"),
        ({"by": ["ID"]}, "108 different values"),
        ({"labels": {"Hernia": "Efusion"}}, "The run has no label 'Efusion'.*Effusion"),
        ({"ignore_labels": ["Lung Nodule"]}, "has none of the run's labels"),
        ({"columns": {"captions": "Text"}}, "no column 'Text'"),
        ({"split": "dev"}, "has no split 'dev'"),
        ({"metrics": ["rouge9"]}, "rouge9"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(home, second, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(home, home / "second", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_it_needs_labels_and_a_folder_of_its_own(home, second, tmp_path):
    write_site(tmp_path / "site", 1, 5)
    with pytest.raises(InputError, match="holds a run"):
        evaluate(home, tmp_path / "site", home / "run")
    with pytest.raises(InputError, match="holds an evaluation"):
        raycap.predict(home / "run", tmp_path / "site", out=home / "there")
    (tmp_path / "site/all.csv").unlink()
    with pytest.raises(InputError, match="use `raycap predict`"):
        evaluate(home, tmp_path / "site", tmp_path / "out")
    with pytest.raises(InputError, match="no column 'Sax'"):
        raycap.run(JOB | {"subgroups": "Sax"}, data=home / "first", out=tmp_path / "run", dry_run=True)


def test_a_run_on_cuis_finds_them_by_name_and_drops_the_columns_that_a_site_lacks(tmp_path, direct):
    write_phantoms(tmp_path / "first", {"train": 30, "valid": 8})
    steps = {name: JOB["steps"][name] for name in ("pixels", "embeddings", "scores", "concepts")}
    job = {"device": "cpu", "steps": steps, "columns": {"concepts": "CUIs"}}
    raycap.run(job, data=tmp_path / "first", out=tmp_path / "run", progress=False)
    names = json.loads((tmp_path / "run/run.json").read_text())["names"]
    cui = raycap.read_rows(tmp_path / "run", "concepts", "valid")["concepts"][0][0].as_py()
    write_site(tmp_path / "site", 4, 6, (names[cui].upper(), "Hernia"))
    metrics = evaluate(tmp_path, tmp_path / "site", tmp_path / "out")["metrics"]
    assert metrics["label_names"]["renamed"] == {names[cui].upper(): cui}
    assert list(metrics["labels"]["test"]) == [cui]
    with pytest.raises(InputError, match="bleu4 scores captions, and the run predicts none"):
        evaluate(tmp_path, tmp_path / "site", tmp_path / "refused", metrics=["macro_f1", "bleu4"])

    # Its own CUIs keep the run's scores, and each gets an operating point too.
    metrics = evaluate(tmp_path, tmp_path / "first", tmp_path / "own", split="valid")["metrics"]
    assert metrics["test"] == metrics_in(tmp_path / "run")["valid"]
    assert metrics["operating_points"]["test"][cui]["sensitivity"] == metrics["labels"]["test"][cui]["recall"]


def test_the_report_calls_a_study_a_study(tmp_path, direct):
    for seed, site in enumerate(("first", "second")):
        write_hospital(tmp_path / site, 24 - 12 * seed, seed)
    job = {"device": "cpu", "holdout": JOB["holdout"], "steps": {"blind": {"use": "blind_caption"}}}
    raycap.run(job, data=tmp_path / "first", out=tmp_path / "run", progress=False)
    outcome = evaluate(tmp_path, tmp_path / "second", tmp_path / "out")
    assert outcome["metrics"]["sizes"] == {"test": {"unit": "study", "images": 12, "patients": 6}}
    text = check_in_browser(tmp_path / "out/report.html", ("beside", "scores"))
    assert "12 test studies of 6 patients" in text and "12 of 12 studies" in text
    assert "test image" not in text


@pytest.mark.parametrize(
    ("cells", "chosen", "is_scored"),
    [("0", None, True), ("", None, False), ("YN", None, False), ("01", ["Effusion"], False)],
    ids=["zeros", "blank", "letters", "not chosen"],
)
def test_a_column_that_was_not_read_is_absent_only_if_it_holds_zeros(
    home, cells, chosen, is_scored, tmp_path, direct
):
    rows = write_site(tmp_path / "site", 4, 5)
    for number, row in enumerate(rows):
        row |= {"Effusion": number % 2, "Fracture": cells and cells[number % len(cells)]}
    write_table(tmp_path / "site", rows)
    found = evaluate(home, tmp_path / "site", tmp_path / "out", columns={"concepts": chosen})["metrics"]
    assert ("Fracture" not in found["label_names"]["unknown"]) == is_scored


@pytest.mark.parametrize("oldest", [">89", "90+"])
def test_ages_go_by_quartile_though_an_anonymiser_has_capped_them(oldest):
    ages = {f"i{age}": str(age) for age in range(21, 88)} | {"old": oldest}
    groups = list(groups_of("Age", ages, list(ages)).values())
    assert list(map(len, groups)) == [17] * 4 and "old" in groups[-1]


def test_an_image_whose_only_known_label_is_not_scored_is_no_perfect_score(home, tmp_path, direct):
    rows = write_site(tmp_path / "site", 4, 5, ("Effusion", "Hernia"))
    for number, row in enumerate(rows):
        row |= {"Effusion": (1, 0, -1)[number % 3], "Hernia": number % 2}
    write_table(tmp_path / "site", rows)
    evaluate(home, tmp_path / "site", tmp_path / "out")
    scored = raycap.read_rows(tmp_path / "out", "concepts:score")["ID"].to_pylist()
    assert set(scored) == {row["ID"] for row in rows if row["Effusion"] >= 0}
