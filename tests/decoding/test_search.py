"""The searches, against transformers' `generate` on small random T5 models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import T5Config, T5ForConditionalGeneration, TopKLogitsWarper, TopPLogitsWarper

from raycap.captions.generate import generate_options
from raycap.decoding.beam import Guide
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.t5 import T5Stepper

END = 1


def random_t5(seed, vocabulary, gated):
    torch.manual_seed(seed)
    config = T5Config(
        vocab_size=vocabulary,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        feed_forward_proj="gated-gelu" if gated else "relu",
        tie_word_embeddings=not gated,
    )
    model = T5ForConditionalGeneration(config).eval()
    # Its own output layer, with a likely end token, so that rows end at many different lengths.
    weight = torch.randn(vocabulary, 32) * (0.3 if gated else 1.7)
    weight[END] *= 2.5
    model.lm_head.weight = torch.nn.Parameter(weight)
    return model


def prompts(rows):
    mask = (torch.arange(9) < torch.randint(2, 10, (rows, 1))).long()
    return torch.randn(rows, 9, 32), mask


@torch.no_grad()
def ours(model, embeds, mask, decoding, keys=None, guide=None):
    encoded = model.encoder(inputs_embeds=embeds, attention_mask=mask).last_hidden_state
    return search(T5Stepper(model, encoded, mask), decoding, keys or range(len(mask)), guide)


def tokens_of(found):
    return [hypothesis.tokens for row in found for hypothesis in row]


def theirs(model, embeds, mask, decoding):
    output = model.generate(
        inputs_embeds=embeds,
        attention_mask=mask,
        return_dict_in_generate=True,
        output_scores=True,
        **generate_options(decoding),
    )
    rows = [row[: row.index(END) + 1] if END in row else row for row in output.sequences[:, 1:].tolist()]
    return rows, getattr(output, "sequences_scores", None)


@st.composite
def decodings(draw):
    beams, longest = draw(st.integers(1, 5)), draw(st.integers(1, 24))
    return Decoding(
        beams=beams,
        candidates=draw(st.integers(1, beams)),
        max_tokens=longest,
        min_tokens=draw(st.integers(0, min(longest, 8))),
        length_penalty=draw(st.sampled_from([1.0, 0.0, 0.6, 2.0, -0.5])),
        repetition_penalty=draw(st.sampled_from([1.0, 1.5, 0.8])),
        no_repeat_ngram=draw(st.integers(0, 3)),
        early_stopping=draw(st.booleans()),
    )


@settings(max_examples=120)
@given(decodings(), st.integers(0, 1000), st.sampled_from([41, 64, 384]), st.booleans())
def test_tokens_and_scores_are_those_of_generate(decoding, seed, vocabulary, gated):
    model = random_t5(seed, vocabulary, gated)
    embeds, mask = prompts(6)
    found = ours(model, embeds, mask, decoding)
    expected, scores = theirs(model, embeds, mask, decoding)
    assert tokens_of(found) == expected
    if scores is not None:
        assert [each.score for row in found for each in row] == pytest.approx(
            scores.tolist(), rel=1e-4, abs=1e-4
        )


@pytest.mark.parametrize(
    "decoding",
    [
        Decoding(beams=3, candidates=2, max_tokens=30),
        Decoding(beams=1, max_tokens=30),
        Decoding(sample=True, candidates=3, top_p=0.9, max_tokens=30),
    ],
)
def test_a_batch_equals_one_by_one_while_rows_leave_it(decoding):
    model = random_t5(3, 41, True)
    embeds, mask = prompts(16)
    sizes = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    together = tokens_of(ours(model, embeds, mask, decoding))
    assert len(set(sizes)) > 3
    alone = [ours(model, embeds[[row]], mask[[row]], decoding, [row])[0] for row in range(16)]
    assert together == tokens_of(alone)


def test_cross_attention_is_projected_once_for_each_image():
    model, calls = random_t5(0, 41, True), []
    key = model.decoder.block[0].layer[1].EncDecAttention.k
    key.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    embeds, mask = prompts(5)
    ours(model, embeds, mask, Decoding(beams=4, min_tokens=5))
    assert calls == [mask.sum()]


def test_samples_follow_the_truncated_distribution():
    model = random_t5(1, 41, True)
    embeds, mask = prompts(1)
    decoding = Decoding(sample=True, candidates=64, max_tokens=1, temperature=1.7, top_k=12, top_p=0.85)
    drawn = tokens_of(ours(model, embeds.expand(150, -1, -1), mask.expand(150, -1), decoding))
    shares = torch.tensor(drawn).flatten().bincount(minlength=41) / len(drawn)

    logits = model(inputs_embeds=embeds, attention_mask=mask, decoder_input_ids=torch.tensor([[0]])).logits[0]
    expected = TopPLogitsWarper(0.85)(None, TopKLogitsWarper(12)(None, logits / 1.7)).softmax(-1)[0]
    assert torch.equal(shares > 0, expected > 0)
    assert torch.allclose(shares, expected, atol=0.015)


def test_sampling_has_no_hidden_top_k_of_50():
    embeds, mask = prompts(1)
    decoding = Decoding(sample=True, candidates=64, max_tokens=1, temperature=50)
    drawn = ours(random_t5(1, 200, True), embeds.expand(10, -1, -1), mask.expand(10, -1), decoding)
    assert len(torch.tensor(tokens_of(drawn)).unique()) > 150


class Ranking(Guide):
    def __init__(self, score):
        self.score = score

    def begin(self, beams, device):
        pass

    def rank(self, rows, parents, tokens, totals, norms):
        return self.score(rows, tokens, totals)

    def follow(self, rows, chosen):
        pass


def test_a_guide_ranks_candidates_without_adding_up():
    model = random_t5(2, 41, True)
    embeds, mask = prompts(8)
    decoding = Decoding(beams=4, min_tokens=4, max_tokens=12, length_penalty=0)
    plain = ours(model, embeds, mask, decoding)
    assert ours(model, embeds, mask, decoding, guide=Ranking(lambda rows, tokens, totals: totals)) == plain

    shifted = ours(model, embeds, mask, decoding, guide=Ranking(lambda rows, tokens, totals: totals + 1))
    assert tokens_of(shifted) == tokens_of(plain)
    assert [row[0].score for row in shifted] == pytest.approx([row[0].score + 1 for row in plain], abs=1e-5)

    shunned = torch.tensor([row[0].tokens[0] for row in plain])
    shun = Ranking(lambda rows, tokens, totals: totals - 100 * (tokens == shunned[rows, None]))
    guided = tokens_of(ours(model, embeds, mask, decoding, guide=shun))
    assert not any(token in tokens for token, tokens in zip(shunned.tolist(), guided, strict=True))
