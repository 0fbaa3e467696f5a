"""Every caption run of the two papers, with tiny models in place of the published ones."""

import re

import pytest

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.corpus.submissions import FALLBACK_CAPTION
from raycap.corpus.tables.labels import read_captions
from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import overridden, read_job
from raycap.retrieval.neighbours import neighbours_in
from tests import tiny_models as language_models
from tests.chat.server import serving
from tests.matching.checkpoints import medclip
from tests.metrics.conftest import as_official, medcat, models, texts  # noqa: F401
from tests.steps.captions.test_captioning import rows_of

JOBS = sorted(path for team in ("aueb", "ds4dh") for path in (BUNDLED / team).glob("*.yaml"))
BRIEFLY = {"train.epochs": 1, "train.batch_size": 8, "train.learning_rate": 1e-3}
SHORT = {"min_tokens": 3, "max_tokens": 6}


@pytest.fixture(scope="module")
def root(tmp_path_factory, texts):  # noqa: F811
    """The jobs share one run folder, and so whatever steps they have in common."""
    root = tmp_path_factory.mktemp("papers")
    write_phantoms(root / "data", {"train": 24, "valid": 8, "test": 4})
    for kind in ("idefics2", "llama", "t5", "bart"):
        getattr(language_models, f"save_{kind}")(root / kind, texts)
    (root / "medclip").mkdir()
    medclip(root / "medclip")
    return root


def shrunk(job, root, tiny, metric_models, url):
    def tiny_settings(step):
        chat = {
            "model": str(root / ("llama" if "Llama" in step.get("model", "") else "idefics2")),
            "quantize": None,
            "max_failures": 1,
        }
        encoder = {"model": metric_models["bertscore_open"]}
        return {
            "decode": {"size": 64},
            "instructblip": {"model": tiny["t5"].name},
            "train_tagger": BRIEFLY | {"backbone": "test_resnet", "pretrained": False},
            "train_sequence_tagger": BRIEFLY,
            "train_captioner": BRIEFLY,
            "train_mixer": BRIEFLY | {"explore.max_tokens": 6, "metric_models": metric_models},
            "train_fuser": BRIEFLY | {"model": str(root / "t5"), "decoding.max_tokens": 6},
            "train_aligner": BRIEFLY | {"model": str(root / "bart")},
            "caption": SHORT,
            "rewrite": SHORT,
            "describe": SHORT | chat,
            "synthesize": SHORT | chat,
            "refine": {"endpoint.url": url},
            "explain_vlm": {"endpoint.url": url, "terms": "names", "max_failures": 1},
            "rerank": {"model": str(root / "medclip")},
            "dmmcs_statistics": encoder,
            "concept_vectors": encoder,
        }.get(step["use"], {})

    settings = {
        f"{name}.{field}": value
        for name, step in job["steps"].items()
        for field, value in tiny_settings(step).items()
    }
    return overridden(job, settings | {"device": "cpu", "data": str(root / "data")})


def test_there_is_a_job_for_each_row_of_auebs_table_8():
    runs = {int(path.name.partition("-")[0]) for path in BUNDLED.glob("aueb/[0-9]*.yaml")}
    assert runs == {1403, 1463, 1724, 1718, 1721, 1723, 1957, 1669, 1954, 1960, 646}


@pytest.mark.parametrize("path", JOBS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_papers_job_runs(direct, as_official, root, tiny, models, path):  # noqa: F811
    out = root / "run"
    with serving() as server:
        server.answer = lambda call: "Refined."
        job = shrunk(read_job(path), root, tiny, models.named, server.url)
        metrics = raycap.run(job, out=out)["metrics"]
    last = next((name for name in ("reranked", "aligned", "refined") if name in job["steps"]), "captions")
    written = rows_of(out, last)
    assert len(written) == 4
    assert 0 <= metrics["steps"][last]["test"]["rouge1"] <= 1
    if "gold" in path.stem:
        assert (metrics["uses_gold"], metrics["submitted"]) == (["captions"], {})
        return

    submitted = read_captions(out / "captions/submission.csv")
    assert {key: text.strip() for key, text in submitted.items()} == {
        key: " ".join(re.sub(r"[\x00-\x1f]", " ", row[0]).split()) or FALLBACK_CAPTION
        for key, row in written.items()
    }
    if last == "reranked":
        offered = rows_of(out, "captions")
        assert all(set(row) == set(offered[key]) for key, row in written.items())
        assert max(map(len, offered.values())) > 1
    if "similar" in job["steps"]:
        found = {key: neighbours_in(row) for key, row in rows_of(out, "similar").items()}
        assert any(found.values())
        assert not any("test" in each.id for row in found.values() for each in row)
    if "boxes" in job["steps"]:
        assert rows_of(out, "boxes").keys() == written.keys()
    if last == "refined":
        assert {key for key, row in written.items() if row == ["Refined."]} == {
            key for key in found if found[key]
        }
