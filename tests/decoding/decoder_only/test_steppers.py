"""The shared prompt's cache and its graph, against `generate`."""

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from raycap.captions.generate import generate_options
from raycap.decoding.decoder_only.graphed import GraphedStepper
from raycap.decoding.decoder_only.stepper import SharedPromptStepper, prefill_through
from raycap.decoding.generators import stepper_for
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from tests.decoding.test_search import END, decodings, tokens_of

KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


def random_decoder(kind, seed, width=16):
    torch.manual_seed(seed)
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "head_dim": width // 4}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 2 / width**0.5}
    ids = {"vocab_size": 41, "pad_token_id": 0, "eos_token_id": END, "bos_token_id": 2}
    config = hf.AutoConfig.for_model(kind, tie_word_embeddings=False, **shape, **ids, **KINDS[kind])
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data[END] *= 2
    return model


def ragged(rows, width=16):
    mask = (torch.arange(7) < torch.randint(2, 8, (rows, 1))).long().flip(1)
    return {"inputs_embeds": torch.randn(rows, 7, width), "attention_mask": mask}


def generated(model, inputs, decoding):
    rows = []
    for embeds, mask in zip(*inputs.values(), strict=True):
        rows += model.generate(inputs_embeds=embeds[None, mask > 0], **generate_options(decoding)).tolist()
    return [row[: row.index(END) + 1] if END in row else row for row in rows]


def graphed(model, inputs, record):
    return GraphedStepper(
        model.model, model.lm_head, lambda: prefill_through(model, inputs), [END], record=record
    )


@pytest.mark.filterwarnings("ignore:Passing `")
@settings(max_examples=10)
@given(st.sampled_from(list(KINDS)), decodings(), st.integers(0, 1000))
def test_growing_and_fixed_shapes_both_give_the_tokens_of_generate(kind, decoding, seed):
    model, inputs = random_decoder(kind, seed), ragged(3)
    expected, stepper = generated(model, inputs, decoding), stepper_for(model, inputs, [END])
    assert type(stepper) is SharedPromptStepper
    assert tokens_of(search(stepper, decoding, range(3))) == expected
    assert tokens_of(search(graphed(model, inputs, lambda step: None), decoding, range(3))) == expected


@pytest.mark.parametrize("decoding", [Decoding(max_tokens=12), Decoding(sample=True, candidates=2)])
def test_one_recording_serves_every_step_while_rows_end(decoding):
    recordings = []

    def traced(step):
        """Stands in for a CUDA graph: the operations of one call are replayed, and its Python is not."""
        recordings.append(make_fx(lambda: step())())
        return recordings[-1]

    model, inputs = random_decoder("mistral", 1), ragged(5)
    found = tokens_of(search(graphed(model, inputs, traced), decoding, range(5)))
    assert found == tokens_of(search(stepper_for(model, inputs, [END]), decoding, range(5)))
    assert len(recordings) == 1
    assert len(set(map(len, found))) > 1


def test_a_step_that_cannot_be_recorded_is_run_plainly_with_a_warning(caplog):
    def refuse(step):
        raise RuntimeError("not permitted while capturing")

    model, inputs, decoding = random_decoder("llama", 0), ragged(2), Decoding(max_tokens=6)
    found = search(graphed(model, inputs, refuse), decoding, range(2))
    assert tokens_of(found) == generated(model, inputs, decoding)
    assert "not permitted while capturing" in caplog.text


def test_the_cache_holds_a_prompt_once_and_stays_where_it_is():
    model, inputs = random_decoder("llama", 0), ragged(2)
    stepper = stepper_for(model, inputs, [END])
    stepper.begin(3, 5)
    places = [each.data_ptr() for each in stepper.cache]
    for _ in range(5):
        stepper.step(torch.randint(2, 41, (2, 3)))
        stepper.follow(torch.randint(3, (2, 3)))
    assert [each.data_ptr() for each in stepper.cache] == places
    assert stepper.cache[0].shape == (2, 2, inputs["attention_mask"].sum(1).max() + 4 * 3, 4)


def test_a_model_wide_enough_to_pack_writes_the_tokens_of_generate_after_its_weights_change():
    model, inputs, decoding = random_decoder("qwen2", 0, 256), ragged(2, 256), Decoding(max_tokens=5)
    layer = model.model.layers[0].mlp.up_proj
    for _ in range(2):
        layer.weight.data.normal_(std=0.2)
        stepper = stepper_for(model, inputs, [END])
        assert tokens_of(search(stepper, decoding, range(2))) == generated(model, inputs, decoding)
    assert (layer in stepper.products.packed) == torch.backends.mkl.is_available()
    assert layer(inputs["inputs_embeds"]).requires_grad
