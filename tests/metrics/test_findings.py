import shutil

import numpy as np
import pytest

from raycap import run
from raycap.corpus.tables.labels import read_captions, read_names
from raycap.errors import InputError
from raycap.metrics.findings.labels import findings_among
from raycap.metrics.findings.reader import FindingReader
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.submission_files import Marking
from raycap.progress import Progress

LABELS = [
    *(
        "Atelectasis",
        "Cardiomegaly",
        "Consolidation",
        "Edema",
        "Fracture",
        "Lung Opacity",
        "Pleural Effusion",
    ),
    *("Pneumonia", "Pneumothorax", "Tension pneumothorax", "Support Devices", "Pleural_Thickening"),
    *("Aneurysm", "Aneurysm of splenic artery", "Mass", "Hematoma, Subdural", "Left ventricular hypertrophy"),
]
MARKS = {"present": "", "absent": "no ", "uncertain": "maybe "}


@pytest.fixture(scope="module")
def read():
    reader = FindingReader(LABELS)
    return lambda text: {
        f"{MARKS[how]}{f'{side} ' if side else ''}{what}" for what, how, side in reader(text)
    }


@pytest.fixture(scope="module")
def f1():
    panel = PanelRecipe(["findings_f1"], findings=LABELS)()
    return lambda caption, reference: panel([caption], [reference])["findings_f1"][0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No pleural effusion", "no pleural effusion"),
        ("Edema w/o effusion", "edema; no pleural effusion"),
        ("NO EFFUSION OR PNEUMOTHORAX.", "no pleural effusion; no pneumothorax"),
        (
            "No consolidation, large effusion, or pneumothorax.",
            "no consolidation; no pleural effusion; no pneumothorax",
        ),
        ("No pneumothorax, small left effusion.", "no pneumothorax; left pleural effusion"),
        ("No pneumothorax. Edema.", "no pneumothorax; edema"),
        ("No pneumothorax; edema", "no pneumothorax; edema"),
        ("No pneumothorax\nEdema", "no pneumothorax; edema"),
        ("There is no evidence of\n edema or\npneumonia.", "no edema; no pneumonia"),
        ("No fracture but there is edema", "no fracture; edema"),
        ("Pneumothorax is not seen.", "no pneumothorax"),
        ("Edema is present and pneumothorax is absent.", "edema; no pneumothorax"),
        ("Edema, pneumonia and pneumothorax are not seen.", "no edema; no pneumonia; no pneumothorax"),
        ("Pneumothorax: none. Edema: mild.", "no pneumothorax; edema"),
        ("The right effusion has resolved.", "no right pleural effusion"),
        ("Partial resolution of the pneumonia.", "pneumonia"),
        ("No change in the left pneumothorax.", "left pneumothorax"),
        ("No filling of the aneurysm.", "aneurysm"),
        ("No fracture of the ribs or pneumothorax.", "no fracture; no pneumothorax"),
        ("CT without contrast: subdural haematoma with free air.", "subdural hematoma"),
        ("No findings to suggest pneumonia.", "no pneumonia"),
        ("The heart is not enlarged.", "no cardiomegaly"),
        ("The heart is mildly enlarged without oedema.", "cardiomegaly; no edema"),
        ("Possible pneumonia", "maybe pneumonia"),
        ("Pneumonia?", "maybe pneumonia"),
        ("Pneumonia cannot be excluded.", "maybe pneumonia"),
        ("Cannot rule out pneumonia.", "maybe pneumonia"),
        ("Small effusion, pneumonia is not excluded.", "pleural effusion; maybe pneumonia"),
        ("The opacity may represent atelectasis.", "lung opacity; maybe atelectasis"),
        ("The opacity is likely due to pneumonia.", "lung opacity; maybe pneumonia"),
        ("Atelectasis versus pneumonia.", "maybe atelectasis; maybe pneumonia"),
        ("Atelectasis or early pneumonia.", "maybe atelectasis; maybe pneumonia"),
        ("Findings consistent with edema.", "edema"),
        ("Left-sided effusion and cardiomegaly.", "left pleural effusion; cardiomegaly"),
        ("Cardiomegaly with pneumonia in the right lung.", "cardiomegaly; right pneumonia"),
        ("Right pneumothorax and left lower lobe atelectasis", "right pneumothorax; left atelectasis"),
        ("The left lung shows consolidation.", "left consolidation"),
        ("Bibasilar atelectasis.", "left atelectasis; right atelectasis"),
        ("Left and right effusions.", "left pleural effusion; right pleural effusion"),
        ("Left effusion; no right effusion.", "left pleural effusion; no right pleural effusion"),
        ("Left lateral decubitus view shows an effusion.", "pleural effusion"),
        ("A mass pushes the trachea to the left.", "mass"),
        ("Right ventricular hypertrophy", "right ventricular hypertrophy"),
        ("Splenic artery aneurysm, pleural thickening", "aneurysm of splenic artery; pleural thickening"),
        ("A pericardial effusion with mass effect. A catheter.", "support device"),
    ],
)
def test_what_a_text_says_of_each_finding(read, text, expected):
    assert read(text) == set(expected.split("; "))


@pytest.mark.parametrize(
    ("caption", "reference", "expected"),
    [
        ("Pleural effusion", "No pleural effusion", 0),
        ("Left pleural effusion", "Right pleural effusion", 0),
        ("Effusion on the left. No pneumothorax.", "Small left pleural effusion", 1),
        ("Effusion", "Left effusion", 0.5),
        ("Possible pneumonia", "Pneumonia", 0.5),
        ("Pneumothorax", "Tension pneumothorax", 0.5),
        ("Possible pneumothorax", "Left tension pneumothorax", 0.125),
        ("Left effusion", "Bilateral effusions", 2 / 3),
        ("Edema and pneumonia", "Edema", 2 / 3),
        ("Left effusion. Impression: effusion.", "Left effusion", 1),
        ("The lungs are clear.", "No pneumothorax.", 1),
        ("The lungs are clear.", "Pneumothorax.", 0),
    ],
)
def test_the_score_of_a_pair_in_either_order(f1, caption, reference, expected):
    assert f1(caption, reference) == f1(reference, caption) == pytest.approx(expected)


def test_plain_statements_give_scikit_learns_f1():
    from sklearn.metrics import f1_score

    names, rng = ["Atelectasis", "Edema", "Fracture", "Pneumonia", "Pneumothorax"], np.random.default_rng(0)
    own, true = rng.integers(0, 3, (2, 60, len(names)))

    def texts(states):
        wordings = ("{} is seen.", "There is no {}.", "Lines are stable.")
        return [
            " ".join(wordings[state].format(name) for state, name in zip(row, names, strict=True))
            for row in states
        ]

    scores = PanelRecipe(["findings_f1"], findings=names)()(texts(own), texts(true))["findings_f1"]
    assert scores.mean() == pytest.approx(f1_score(true == 0, own == 0, average="samples", zero_division=1))


def test_any_text_agrees_with_itself(f1):
    words = [*".,;:?()-\né", "no", "left", "edema", "non-", "or", "of the", "is not seen", "mass_", "3.5"]
    rng = np.random.default_rng(0)
    for _ in range(150):
        text = "edema" + rng.choice(["", " "]).join(rng.choice(words, 14))
        assert f1(text, text) == 1, text


def test_named_labels_all_count_and_concepts_only_if_they_are_findings():
    named = {name: name for name in ("No Finding", "normal", "Line malposition")}
    concepts = ["Chest", "Ultrasonography", "Aponeurosis", "Pancreatitis, Acute", "Cysts", "Stent, device"]
    names = named | {f"C{number}": name for number, name in enumerate(concepts)}
    assert findings_among(names) == ["Cysts", "Line malposition", "Pancreatitis, Acute", "Stent, device"]


def test_a_submission_is_scored_by_the_labels_of_its_gold_table(tmp_path):
    gold, submission = tmp_path / "gold.csv", tmp_path / "submission.csv"
    gold.write_text("ID,Caption,Labels\na,Pleural effusion,Pleural Effusion\nb,Left rib fracture,Fracture\n")
    submission.write_text("ID,Caption\na,No pleural effusion\nb,Fracture of a left rib\n")
    [scores] = Marking(gold, metrics=["findings_f1"]).score([submission], Progress(False))
    assert scores["findings_f1"].tolist() == [0, 1]
    with pytest.raises(InputError, match="--names"):
        Marking(submission, metrics=["findings_f1"]).score([submission], Progress(False))


def test_a_job_scores_and_chooses_by_it_and_scores_again_when_the_findings_change(phantoms, direct, tmp_path):
    data, out = shutil.copytree(phantoms, tmp_path / "data"), tmp_path / "run"
    gold = read_captions(data / "test_captions.csv")
    swapped = {key: text.replace("on the left", "on the right") for key, text in gold.items()}
    rows = {
        **read_captions(data / "train_captions.csv"),
        **read_captions(data / "valid_captions.csv"),
        **swapped,
    }
    (tmp_path / "own.csv").write_text(
        "ID,Caption\n" + "".join(f'{key},"{text}"\n' for key, text in rows.items())
    )
    steps = {
        "own": {"use": "import_captions", "files": [str(tmp_path / "own.csv")]},
        "chosen": {"use": "consensus", "of": ["own"], "metric": "findings_f1"},
    }
    job = {"data": str(data), "steps": steps, "metrics": ["findings_f1"]}
    assert findings_among(read_names(data / "cui_mapping.csv")) == ["Cyst", "Nodule"]
    wrong = [text for text in gold.values() if "on the left" in text]
    assert run(job, out=out, progress=False)["metrics"]["test"]["findings_f1"] == pytest.approx(
        1 - len(wrong) / len(gold)
    )
    names = data / "cui_mapping.csv"
    names.write_text(names.read_text().replace("Cyst", "Ring"))
    fewer = sum("nodule" in text for text in wrong)
    assert 0 < fewer < len(wrong)
    assert run(job, out=out, progress=False)["metrics"]["test"]["findings_f1"] == pytest.approx(
        1 - fewer / len(gold)
    )
    names.write_text(names.read_text().replace("Nodule", "Spot"))
    with pytest.raises(InputError, match="needs labels that are findings"):
        run(job, out=out, progress=False)
