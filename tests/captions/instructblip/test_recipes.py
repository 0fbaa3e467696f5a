import pytest
import torch
from transformers import InstructBlipConfig, InstructBlipForConditionalGeneration, T5Config

from raycap.captions.adapters import merge_lora
from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.recipes import apply_recipe
from raycap.captions.objective import CaptionObjective
from raycap.captions.settings import Lora


def flan_t5_xl():
    text = T5Config(d_model=2048, d_ff=5120, num_layers=24, num_heads=32, feed_forward_proj="gated-gelu")
    with torch.device("meta"):
        model = InstructBlipForConditionalGeneration(InstructBlipConfig(text_config=text))
        model.language_model.lm_head.weight = torch.nn.Parameter(torch.empty(32128, 2048))
    return model


@pytest.mark.parametrize(("recipe", "decoder", "qformer"), [("aueb", 334, 190), ("ds4dh", 300, 150)])
def test_the_papers_recipes_freeze_their_tensors_at_full_size(recipe, decoder, qformer):
    model = Captioner(flan_t5_xl(), text=None)
    apply_recipe(model, recipe, Lora())
    for part, last_frozen in ((model.language_model.decoder, decoder), (model.qformer.encoder, qformer)):
        trained = [each.requires_grad for each in part.parameters()]
        assert trained == [index > last_frozen for index in range(len(trained))]
    assert not any(each.requires_grad for each in model.language_model.encoder.parameters())
    if recipe == "ds4dh":
        # DS4DH train 225 tensors. Six of those are in the vision tower, which raycap freezes whole.
        assert sum(each.requires_grad for each in model.parameters()) == 225 - 6


@pytest.mark.parametrize("language", ["t5", "llama"])
def test_lora_trains_only_adapters_and_merges_without_changing_the_loss(tiny, language):
    model = Captioner.load(tiny[language], torch.float32)
    apply_recipe(model, "lora", Lora(rank=2))
    adapters = {name: each for name, each in model.language_model.named_parameters() if each.requires_grad}
    assert adapters
    assert all("lora_" in name for name in adapters)

    objective = CaptionObjective(model, "Describe.").eval()
    batch = objective.collate(torch.randn(1, 65, 32).numpy(), model.text.targets(["Axial CT scan."], 128))
    with torch.no_grad():
        untouched = objective(**batch).item()
        for each in adapters.values():
            each.normal_(std=0.05)
        adapted = objective(**batch).item()
        merge_lora(model)
        assert objective(**batch).item() == pytest.approx(adapted, rel=1e-4)
    assert adapted != pytest.approx(untouched, rel=1e-3)
    assert not any("lora_" in name for name in model.state_dict())
