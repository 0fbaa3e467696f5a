"""The search on other architectures than T5, and diverse beam groups."""

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.captions.generate import generate_options
from raycap.decoding.generators import decode, stepper_for
from raycap.decoding.sampling import roll_out
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from tests.captions.dmmcs.test_guidance import Table, log_probs
from tests.decoding.test_search import END, decodings, tokens_of

IDS = {"vocab_size": 41, "pad_token_id": 0, "eos_token_id": END, "bos_token_id": 2}


def random_model(kind, seed):
    torch.manual_seed(seed)
    if kind == "bart":
        sides = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
        }
        config = hf.BartConfig(d_model=16, init_std=0.5, forced_eos_token_id=None, **sides, **IDS)
        return hf.BartForConditionalGeneration(config).eval()
    if kind == "gpt2":
        config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, **IDS)
        return hf.GPT2LMHeadModel(config).eval()
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(initializer_range=0.5, **shape, **IDS)).eval()


def inputs_for(model):
    mask = (torch.arange(7) < torch.randint(2, 8, (4, 1))).long()
    return {
        "inputs_embeds": torch.randn(4, 7, 16),
        "attention_mask": mask if model.config.is_encoder_decoder else mask.flip(1),
    }


@settings(max_examples=30)
@given(st.sampled_from(["bart", "gpt2", "llama"]), decodings(), st.integers(0, 1000))
def test_tokens_are_those_of_generate_one_by_one(kind, decoding, seed):
    model = random_model(kind, seed)
    inputs = inputs_for(model)
    rows = []
    for embeds, mask in zip(*inputs.values(), strict=True):
        alone = model.generate(inputs_embeds=embeds[None, mask > 0], **generate_options(decoding))
        rows += alone[:, int(kind == "bart") :].tolist()
    expected = [row[: row.index(END) + 1] if END in row else row for row in rows]
    assert tokens_of(decode(model, inputs, decoding, range(4), [END])) == expected


def test_any_of_several_end_tokens_ends_a_reply():
    model, decoding = random_model("llama", 0), Decoding(beams=1, max_tokens=12)
    inputs = inputs_for(model)
    plain = tokens_of(decode(model, inputs, decoding, range(4), [END]))[0]
    ended = tokens_of(decode(model, inputs, decoding, range(4), [END, plain[3]]))[0]
    assert len(ended) <= 4 < len(plain)
    assert ended == [*plain[: len(ended) - 1], END]


@torch.no_grad()
def test_the_greedy_lane_changes_no_sample():
    model, sampling = random_model("bart", 1), Decoding(sample=True, candidates=2, top_p=0.9, max_tokens=9)
    inputs = inputs_for(model)
    found = roll_out(stepper_for(model, inputs, [END]), sampling, range(4), with_greedy=True)
    greedy = Decoding(beams=1, max_tokens=9)
    assert tokens_of(row[:2] for row in found) == tokens_of(decode(model, inputs, sampling, range(4), [END]))
    assert tokens_of(row[2:] for row in found) == tokens_of(decode(model, inputs, greedy, range(4), [END]))


@pytest.mark.parametrize("width", [1, 2])
def test_groups_follow_hamming_diversity(width):
    decoding = Decoding(beams=3 * width, groups=3, candidates=3, diversity=0.8, min_tokens=5, max_tokens=5)
    found = search(Table(0, 4), decoding, [])
    for row in range(4):
        groups = [[([], 0.0)] for _ in range(3)]
        for _ in range(5):
            taken = []
            for beams in groups:
                grown = [
                    ([*tokens, token], total + value - 0.8 * taken.count(token))
                    for tokens, total in beams
                    for token, value in enumerate(log_probs(0, row, tokens).tolist())
                    if token
                ]
                beams[:] = sorted(grown, key=lambda each: -each[1])[:width]
                taken += [tokens[-1] for tokens, _ in beams]
        expected = sorted((beams[0] for beams in groups), key=lambda each: -each[1])
        assert [each.tokens for each in found[row]] == [tokens for tokens, _ in expected]
    assert any(len({tuple(each.tokens) for each in row}) == 3 for row in found)
