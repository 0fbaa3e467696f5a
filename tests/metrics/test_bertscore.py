import numpy as np
import pytest
import torch
from bert_score import BERTScorer

from raycap.corpus.tables.labels import read_captions
from raycap.errors import InputError
from raycap.metrics.model_based.bertscore import BertScore
from raycap.metrics.rouge import preprocess
from raycap.models.devices import Device
from raycap.pretrained import Source
from tests.metrics import checkpoints

CPU = Device.choose(gpu=False)


def largest_difference(model, layer, captions, references, idf=True):
    """From the bert-score package, over F, precision and recall."""
    own, true = ([preprocess(text) for text in side] for side in (captions, references))
    theirs = BERTScorer(model, layer, nthreads=0, idf=idf, idf_sents=true if idf else None, device="cpu")
    precision, recall, harmonic = theirs.score(own, true, batch_size=1)
    ours = BertScore(Source(model), layer, CPU)
    ours.weigh_by(references if idf else ())
    return np.abs(ours.score(captions, references) - np.stack([harmonic, precision, recall])).max()


def real_pairs(shared, count=500):
    gold = read_captions(shared / "data/rocov2-tables/valid_captions.csv.gz")
    predicted = read_captions(shared / "cases/valid_captions_predicted.csv.gz")
    # bert-score fails on an empty text.
    keys = [key for key in gold if all(preprocess(side[key]).strip() for side in (gold, predicted))][:count]
    return [predicted[key] for key in keys], [gold[key] for key in keys]


@pytest.mark.parametrize("kind", ["deberta", "bert"])
def test_it_equals_the_package_on_500_real_pairs(shared, tmp_path, kind):
    captions, references = real_pairs(shared)
    torch.manual_seed(0)
    model = checkpoints.encoder(kind, tmp_path, references)
    assert len(captions) == 500
    assert largest_difference(model, 2, captions, references) < 1e-5


@pytest.mark.parametrize(("kind", "idf"), [("deberta", True), ("bert", False), ("roberta", True)])
def test_it_equals_the_package_on_repeated_and_overlong_texts(texts, tmp_path, kind, idf):
    torch.manual_seed(0)
    model = checkpoints.encoder(kind, tmp_path, texts)
    long = " ".join(texts * 2)
    captions, references = [*texts[:12], texts[0], long, "unseen wörds"], [*texts[6:19], texts[1], long]
    assert largest_difference(model, 2, captions, references, idf) < 1e-5


def test_each_text_is_encoded_once_and_the_cache_is_bounded(models, texts):
    scorer, encoded = BertScore(Source(models.named["bertscore"]), 2, CPU, cache_bytes=8000), []
    scorer.model.embeddings.register_forward_hook(lambda _, given, output: encoded.append(len(output)))
    assert len(scorer.model.encoder.layer) == 2
    first = scorer.score(["a cyst", "A cyst.", "mass"], ["mass", "liver", "liver"])
    assert sum(encoded) == 3
    np.testing.assert_allclose(scorer.score(["a cyst"], ["liver"]), first[:, 1:2], atol=1e-6)
    assert sum(encoded) == 4
    scorer.score(texts, texts[::-1])
    assert 0 < sum(each.vectors.untyped_storage().nbytes() for each in scorer.cache.values()) <= 8000


def test_new_weights_reach_cached_references(models, texts):
    used, fresh = (BertScore(Source(models.named["bertscore"]), 2, CPU) for _ in range(2))
    before = used.score(texts[:4], texts[4:8])
    for scorer in (used, fresh):
        scorer.weigh_by(texts)
    after = used.score(texts[:4], texts[4:8])
    np.testing.assert_array_equal(after, fresh.score(texts[:4], texts[4:8]))
    assert np.abs(after - before).max() > 1e-3


def test_a_text_whose_every_word_is_in_every_reference_scores_0(models):
    scorer = BertScore(Source(models.named["bertscore"]), 2, CPU)
    scorer.weigh_by(["cyst"])
    assert scorer.score(["cyst"], ["cyst"]).tolist() == [[0], [0], [0]]


def test_a_layer_that_is_not_there_is_refused(models):
    with pytest.raises(InputError, match="has 3 layers"):
        BertScore(Source(models.named["bertscore"]), 4, CPU)
