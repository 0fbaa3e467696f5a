"""Each test runs where the real weights are in the Hugging Face cache."""

import pytest
from huggingface_hub import try_to_load_from_cache

from raycap.metrics.settings import MetricModels
from tests.metrics.conftest import panel_of

DEFAULTS = MetricModels()


def cached(repository, *files):
    for file in files or ("model.safetensors", "pytorch_model.bin"):
        if isinstance(path := try_to_load_from_cache(repository, file), str):
            return path
    return pytest.skip(f"the weights of {repository} are not in the Hugging Face cache")


def test_bleurt_gives_the_scores_in_bleurt_pytorchs_readme():
    cached(DEFAULTS.bleurt)
    references = ["a bird chirps by the window", "this is a random sentence"]
    scores = panel_of(["bleurt"], {})([references[0], "this looks like a random sentence"], references)
    assert scores["bleurt"] == pytest.approx([0.96044141, 0.80800503], abs=1e-4)


def test_alignscore_large_gives_the_score_in_its_repositorys_eighth_issue():
    checkpoint = cached(DEFAULTS.alignscore, "AlignScore-large.ckpt")
    cached(DEFAULTS.alignscore_tokenizer, "vocab.json", "tokenizer.json")
    panel = panel_of(["alignscore_custom"], {"alignscore_custom": checkpoint})
    assert panel(["hello world."], ["hello world."])["alignscore_custom"] == pytest.approx(
        [0.98871756], abs=1e-4
    )


def test_alignscore_base_tells_support_from_contradiction():
    cached(DEFAULTS.alignscore, "AlignScore-base.ckpt")
    cached(DEFAULTS.alignscore_tokenizer, "vocab.json", "tokenizer.json")
    panel = panel_of(["alignscore_custom"], {"alignscore_custom": DEFAULTS.alignscore})
    scores = panel(["There is a mass.", "There is no mass."], ["CT shows a mass."] * 2)
    assert scores["alignscore_custom"][0] > 0.5 > scores["alignscore_custom"][1]


@pytest.mark.parametrize(
    ("name", "file"), [("chexbert_f1", "chexbert.pth"), ("radgraph_f1", "radgraph-xl.tar.gz")]
)
def test_a_clinical_model_tells_a_finding_from_its_denial(name, file):
    cached(getattr(DEFAULTS, name), file)
    scores = panel_of([name], {})(["Pleural effusion.", "No pleural effusion."], ["Pleural effusion."] * 2)
    assert scores[name][0] == 1
    assert scores[name][1] <= 0.5


def test_bertscore_gives_the_scores_on_the_evaluate_librarys_card():
    cached(model := "distilbert/distilbert-base-uncased")
    panel = panel_of(["bertscore_open"], {"bertscore_open": model, "bertscore_open_layer": 5})
    # The card prints "hello world", for which the package gives 0.790 and not the figure beside it.
    scores = panel(["hello there", "general kenobi"], ["goodnight moon", "the sun is shining"])
    assert scores["bertscore_open"] == pytest.approx([0.73807371, 0.57324815], abs=1e-5)


def test_the_official_bertscore_equals_the_package(texts):
    cached(DEFAULTS.bertscore)
    from bert_score import BERTScorer

    from raycap.metrics.rouge import preprocess

    ours = panel_of(["bertscore"], {}, texts)(texts[:4], texts[4:8])["bertscore"]
    theirs, cleaned = BERTScorer(DEFAULTS.bertscore, nthreads=0, idf=True), list(map(preprocess, texts))
    theirs._tokenizer.model_max_length = 512
    theirs.compute_idf(cleaned)
    assert ours == pytest.approx(theirs.score(cleaned[:4], cleaned[4:8])[2].numpy(), abs=1e-4)


def test_the_open_profile_prefers_a_paraphrase_to_a_contradiction_or_another_subject():
    cached(DEFAULTS.bertscore_open)
    cached(DEFAULTS.nli_consistency)
    panel = panel_of(["bertscore_open", "nli_consistency"], {})
    scores = panel(["There is a mass.", "There is no mass.", "MRI of the knee."], ["CT shows a mass."] * 3)
    assert scores["nli_consistency"][0] > 0.5 > scores["nli_consistency"][1:].max()
    assert scores["bertscore_open"][0] > scores["bertscore_open"][2]
