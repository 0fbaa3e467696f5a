"""The engine's slots and their graphs, against `generate`."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from raycap.captions.generate import generate_options
from raycap.decoding import engine
from raycap.decoding.cuda_graphs import kept_buffers
from raycap.decoding.decoder_only import stepper as decoder_only
from raycap.decoding.decoder_only.passes import Prompts
from raycap.decoding.decoder_only.prefill import Embedded, ThroughModel
from raycap.decoding.decoder_only.stepper import SlotStepper
from raycap.decoding.generators import stepper_for
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from tests.captions.dmmcs.test_guidance import dmmcs
from tests.decoding.test_fast_paths import traced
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
    return SlotStepper(
        model.model, model.lm_head, Embedded(model.model, Prompts(*inputs.values())), [END], record
    )


@contextmanager
def engine_with(slots, lag=1):
    """With a lag, as on a GPU, the host learns a step late that a row has ended."""
    with (
        patch.multiple(decoder_only, MOST_SLOTS=slots, FEWEST_SEQUENCES=1, _TOKENS_IN_A_PASS=14),
        patch.object(engine, "lag_on", lambda device: lag),
    ):
        yield


def rows_of(inputs, rows):
    return {name: each[rows] for name, each in inputs.items()}


@pytest.mark.filterwarnings("ignore:Passing `")
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(decodings(), st.integers(0, 1000), st.integers(1, 5), st.permutations(range(5)), st.integers(0, 1))
def test_any_slots_and_order_of_arrival_give_the_tokens_of_generate(kind, decoding, seed, slots, order, lag):
    model, inputs = random_decoder(kind, seed), rows_of(ragged(5), order)
    expected = generated(model, inputs, decoding)
    through = SlotStepper(model.model, model.lm_head, ThroughModel(model, inputs), [END])
    with engine_with(slots, lag):
        for stepper in (
            stepper_for(model, inputs, [END]),
            graphed(model, inputs, lambda step: None),
            through,
        ):
            assert tokens_of(search(stepper, decoding, range(5))) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"sample": True, "candidates": 3, "top_p": 0.9, "no_repeat_ngram": 2},
        {"beams": 4, "groups": 2, "candidates": 4, "min_tokens": 2},
        {"beams": 1, "repetition_penalty": 3, "no_repeat_ngram": 1},
    ],
)
def test_a_row_that_comes_late_writes_and_scores_what_it_does_alone(options):
    model, inputs, decoding = random_decoder("gemma3_text", 1), ragged(9), Decoding(max_tokens=10, **options)
    alone = [
        search(stepper_for(model, rows_of(inputs, [row]), [END]), decoding, [row])[0] for row in range(9)
    ]
    with engine_with(3):
        found = search(stepper_for(model, inputs, [END]), decoding, range(9))
    assert tokens_of(found) == tokens_of(alone)
    scores = [[each.score for row in side for each in row] for side in (found, alone)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_a_guided_row_that_comes_late_writes_and_scores_what_it_does_alone():
    model, inputs, decoding = random_decoder("llama", 1), ragged(7), Decoding(max_tokens=9)
    tags, shared = ["AB", "C", "", "BD", "A", "CB", "B"], dmmcs()

    def guided(rows, alpha=0.6):
        guide = shared.guide([tags[row] for row in rows], alpha)
        return search(stepper_for(model, rows_of(inputs, rows), [END]), decoding, rows, guide)

    alone = [guided([row])[0] for row in range(7)]
    with engine_with(2):
        found = guided(list(range(7)))
    assert tokens_of(found) == tokens_of(alone) != tokens_of(guided(list(range(7)), 0))
    assert [row[0].score for row in found] == pytest.approx([row[0].score for row in alone], abs=1e-4)


def test_a_row_of_nans_leaves_nothing_in_its_slot():
    model, inputs, decoding = random_decoder("llama", 1), ragged(3), Decoding(beams=1, max_tokens=8)
    expected = generated(model, inputs, decoding)
    inputs["inputs_embeds"][0] = torch.nan
    with engine_with(1):
        found = search(graphed(model, inputs, lambda step: None), decoding, range(3))
    assert tokens_of(found)[1:] == expected[1:]


@pytest.mark.parametrize("options", [{"length_penalty": 0}, {"sample": True, "candidates": 2}])
def test_a_few_recordings_serve_every_batch_until_the_weights_move(options):
    model, inputs, recordings = random_decoder("mistral", 1).requires_grad_(False), ragged(9), []
    decoding = Decoding(max_tokens=12, **options)

    def check(rows):
        given = rows_of(inputs, rows)
        expected = tokens_of(search(stepper_for(model, given, [END]), decoding, range(len(rows))))
        with engine_with(4):
            stepper = graphed(model, given, lambda step: recordings.append(step) or traced(step))
            assert tokens_of(search(stepper, decoding, range(len(rows)))) == expected
        return len(recordings)

    check(list(range(9)))
    assert 1 < check([8, 7, 6, 5, 4, 3]) <= 4
    assert check([2]) == check([2]) <= 4
    before, layer = len(recordings), model.model.layers[0].mlp.up_proj
    layer.weight.data = layer.weight.data.roll(1, 0)
    assert check([2]) == before + 1


def test_a_model_in_training_keeps_no_memory_between_its_searches():
    model = random_decoder("llama", 0)
    search(graphed(model, ragged(2), lambda step: None), Decoding(max_tokens=3), range(2))
    assert model.model not in kept_buffers


@pytest.mark.parametrize("is_guided", [False, True])
def test_the_host_reads_no_tensor_between_two_steps(is_guided):
    """It would wait for the GPU. It learns which rows have ended from a copy, a step later."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation.__name__.partition(".")[0])
            return operation(*args, **kwargs or {})

    model, seen = random_decoder("llama", 1), set()
    stepper = SlotStepper(
        model.model, model.lm_head, ThroughModel(model, ragged(4)), [END, 5], lambda step: None
    )
    rows = stepper.begin_some(3, 12)
    stepper.begin_some = lambda beams, steps: rows
    decoding = Decoding(max_tokens=12, min_tokens=2, repetition_penalty=2, no_repeat_ngram=2)
    guide = dmmcs().guide(["AB", "C", "", "D"], 0.3) if is_guided else None
    with engine_with(4), Reads():
        search(stepper, decoding, range(4), guide)
    assert "topk" in seen and not seen & {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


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
    places = [each.data_ptr() for each in stepper.slots.cache.values()]
    for _ in range(5):
        stepper.step(torch.randint(2, 41, (2, 3)))
        stepper.follow(torch.randint(3, (2, 3)))
    assert [each.data_ptr() for each in stepper.slots.cache.values()] == places
    assert stepper.slots.cache[0, 0].shape == (2, 2, inputs["attention_mask"].sum(1).max() + 4 * 3, 4)


def test_a_model_wide_enough_to_pack_writes_the_tokens_of_generate_after_its_weights_change():
    model, inputs, decoding = random_decoder("qwen2", 0, 256), ragged(2, 256), Decoding(max_tokens=5)
    layer = model.model.layers[0].mlp.up_proj
    for _ in range(2):
        layer.weight.data.normal_(std=0.2)
        stepper = stepper_for(model, inputs, [END])
        assert tokens_of(search(stepper, decoding, range(2))) == generated(model, inputs, decoding)
    assert (layer in stepper.products.packed) == torch.backends.mkl.is_available()
    assert layer(inputs["inputs_embeds"]).requires_grad
