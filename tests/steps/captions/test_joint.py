import numpy as np
import pytest
import torch

import raycap
from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.joint import JointObjective, Term, Termed
from raycap.captions.instructblip.tower import Tower
from raycap.captions.objective import PromptedObjective
from raycap.errors import InputError
from raycap.job.graph import build_graph
from raycap.job.spec.files import overridden, read_job
from raycap.job.spec.schema import validate
from tests.steps.concepts.test_concept_papers import facts_of


@torch.no_grad()
def test_the_loss_is_the_captions_and_each_terms_at_its_own_query(tiny):
    model = Captioner.load(tiny["t5"], torch.float32).eval()
    texts = ["left", "right lung", "mass", "chest", "brain", "lesion", "image", "this", "full"]
    terms = [Term(text, 0.1 * place, place) for place, text in enumerate(texts, 1)]
    tokens = Tower.load(tiny["t5"], torch.float32)(torch.randint(0, 256, (2, 32, 32, 3), dtype=torch.uint8))
    targets = [Termed([5, 6, 1], "Describe.", [0, 8]), Termed([7, 1], "Describe.", [])]
    plain = PromptedObjective(model)
    batch = plain.collate(tokens.numpy(), targets)
    captions = plain(**batch)
    queries, _ = model.prefix(**{name: each for name, each in batch.items() if name != "labels"})
    table = model.language_model.get_input_embeddings()
    vectors = torch.stack([table(torch.tensor(row)).mean(0) for row in model.text.tokens(texts)])
    expected = 0
    for image, target in enumerate(targets):
        for place, term in enumerate(terms):
            cosine = torch.cosine_similarity(queries[image, place % 8], vectors[place] - vectors.mean(0), 0)
            odds = term.share / (1 - term.share) * np.exp(10 * cosine.item())
            expected -= term.weight * np.log((odds if place in target.terms else 1) / (1 + odds))
    for weight in (0, 0.5):
        joint = JointObjective(model, terms, weight)
        loss = joint(**joint.collate(tokens.numpy(), targets))
        assert loss.item() == pytest.approx(expected + weight * captions.item(), rel=1e-4)


def test_quicks_captioner_looks_at_the_image(direct, phantoms, tmp_path):
    changes = {
        **dict.fromkeys(["steps.tagger", "steps.scores", "steps.concepts"]),
        "pixels.size": 64,
        "steps.base": {"use": "tiny_instructblip", "width": 32},
        "bridge.train": {"epochs": 6, "learning_rate": 3e-3, "zero_stage": 3},
        "captioner.train": {"epochs": 8, "learning_rate": 1e-2, "keep": "best_or_start"},
        "captioner.resources.workers": 1,
        "steps.captions": {"use": "caption", "model": "captioner", "features": "vision", "max_tokens": 20},
    }
    job = overridden(read_job("quick"), changes)
    job["steps"] = {name: step for name, step in job["steps"].items() if step}
    metrics = raycap.run(job, data=phantoms, out=tmp_path)["metrics"]
    assert metrics["controls"]["captions"]["test"]["image_gain"] > 0.05
    assert facts_of(tmp_path, "captioner")["kept_epoch"] > 0


@pytest.mark.parametrize(
    ("change", "said"),
    [({"bridge.recipe": "full"}, "recipe: bridge"), ({"bridge.losses": {"words": 0}}, "use train_captioner")],
)
def test_losses_that_would_teach_nothing_are_refused(change, said):
    with pytest.raises(InputError, match=said):
        build_graph(validate(overridden(read_job("quick"), change)))
