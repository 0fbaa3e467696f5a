import pytest
import torch
import transformers as hf

from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.assemble import as_tower, assemble
from raycap.captions.instructblip.tower import Tower
from raycap.captions.settings import QFormer
from raycap.errors import InputError
from raycap.pretrained import Source

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 8,
    "image_size": 48,
}


def random_encoder(kind):
    torch.manual_seed(0)
    model = (
        hf.Dinov2Model(hf.Dinov2Config(**SHAPE)) if kind == "dinov2" else hf.ViTModel(hf.ViTConfig(**SHAPE))
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
@torch.no_grad()
def test_the_assembled_model_computes_what_its_parts_do(kind, tiny, tmp_path):
    encoder = random_encoder(kind)
    encoder.save_pretrained(tmp_path / "vision")
    hf.ViTImageProcessor(image_mean=[0.4] * 3, image_std=[0.2] * 3).save_pretrained(tmp_path / "vision")
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny["t5"].name)
    config = hf.T5Config(
        vocab_size=len(tokenizer),
        d_model=24,
        d_kv=6,
        d_ff=32,
        num_layers=1,
        num_heads=4,
        tie_word_embeddings=False,
    )
    config.decoder_start_token_id = 0
    language = hf.T5ForConditionalGeneration(config).eval()
    # Like Flan-T5's, its output layer is not its embedding table.
    language.lm_head.weight = torch.nn.Parameter(torch.randn(len(tokenizer), 24))
    language.save_pretrained(tmp_path / "language")
    tokenizer.save_pretrained(tmp_path / "language")

    whole = tmp_path / "whole"
    assemble(
        Source(str(tmp_path / "vision")), Source(str(tmp_path / "language")), QFormer(head_width=4), 32, whole
    )

    pixels = torch.randint(0, 256, (2, 32, 32, 3), dtype=torch.uint8)
    expected = encoder((pixels.permute(0, 3, 1, 2) / 255 - 0.4) / 0.2, interpolate_pos_encoding=True)
    tower = Tower.load(Source(str(whole)), torch.float32, "float32")
    assert torch.allclose(tower(pixels), expected.last_hidden_state, atol=1e-4)
    ids = {"input_ids": torch.tensor([[5, 6, 1]]), "decoder_input_ids": torch.tensor([[0, 7]])}
    loaded = Captioner.load(Source(str(whole)), torch.float32).eval().language_model
    assert torch.allclose(loaded(**ids).logits, language(**ids).logits, atol=1e-5)


def test_a_size_that_the_patches_do_not_tile_is_refused():
    with pytest.raises(InputError, match="not a multiple"):
        as_tower(random_encoder("vit"), 30)


def test_a_model_of_another_class_is_named(tmp_path):
    random_encoder("vit").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="a vit model, not InstructBLIP"):
        Captioner.load(Source(str(tmp_path)), torch.float32)
