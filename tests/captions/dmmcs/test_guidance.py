"""DMMCS against a slow search that decodes every candidate to text and applies the formula to it."""

import math
import re
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from raycap.captions.dmmcs.guide import Dmmcs
from raycap.captions.dmmcs.spelling import Speller
from raycap.captions.dmmcs.statistics import Statistics, learn
from raycap.captions.dmmcs.vectors import read_vectors
from raycap.corpus.phantoms import draw_phantom
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.errors import InputError

NAMES = {"A": "Chest X-Ray", "B": "Nodule", "C": "Cyst of the (left) kidney", "D": "unheardof", "E": "the"}
PIECES = [
    "</s>",
    " a",
    " the",
    " chest",
    " x",
    "-",
    "ray",
    " nod",
    "ule",
    "ules",
    " Cyst",
    "s",
    ".",
    " left",
    ",b.",
]
CAPTIONS = [
    ("A chest X-ray, with a nodule.", "AB"),
    ("Nodules in the left chest", "BC"),
    ("cysts", "C"),
    ("a cyst b nod", "CB"),
    ("", "A"),
]


def vector(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(0.4, 1, 6)


def cosine(one, other):
    return one @ other / np.linalg.norm(one) / np.linalg.norm(other)


def words(text):
    return [
        word
        for word in re.findall("[a-z]+", text.lower())
        if word not in ("a", "the", "of", "in", "with", "s")
    ]


KNOWN = {word for text in (*NAMES.values(), *(caption for caption, _ in CAPTIONS)) for word in words(text)}


def mcs(tag, text):
    centroid = np.mean([vector(word) for word in words(NAMES[tag])], 0)
    return max([0, *(cosine(centroid, vector(word)) for word in words(text) if word in KNOWN)])


def mmcs(tag):
    return np.median([mcs(tag, caption) for caption, tags in CAPTIONS if tag in tags] or [0.5])


class Pieces:
    """A tokenizer in which words are split, and one token holds a whole word between two marks."""

    def __call__(self, text, add_special_tokens):
        return {"input_ids": [PIECES.index(f" {text}")]}

    def __len__(self):
        return len(PIECES)

    def decode(self, tokens, skip_special_tokens):
        return "".join(PIECES[token] for token in tokens if token).strip()


def log_probs(seed, row, tokens):
    generator = torch.Generator().manual_seed(zlib.crc32(repr((seed, row, tokens)).encode()))
    return (1.5 * torch.randn(len(PIECES), generator=generator)).log_softmax(0)


class Table:
    """A decoder whose next token depends on the whole prefix, at random."""

    start, end, device = 0, 0, torch.device("cpu")

    def __init__(self, seed, rows):
        self.seed, self.rows, self.prefixes = seed, list(range(rows)), None

    def begin(self, beams, steps):
        return len(self.rows)

    def step(self, tokens):
        grown = zip(self.prefixes or (), tokens.tolist(), strict=False)
        self.prefixes = [[[*prefix, token] for prefix, token in zip(*row, strict=True)] for row in grown] or [
            [[] for _ in row] for row in tokens
        ]
        return torch.stack(
            [
                torch.stack([log_probs(self.seed, row, prefix) for prefix in own])
                for row, own in zip(self.rows, self.prefixes, strict=True)
            ]
        )

    def follow(self, parents):
        self.prefixes = [
            [own[parent] for parent in row] for own, row in zip(self.prefixes, parents.tolist(), strict=True)
        ]

    def keep(self, rows):
        self.rows, self.prefixes = ([each[row] for row in rows] for each in (self.rows, self.prefixes))


def slow_search(seed, row, tags, alpha, decoding):
    tags, width = [tag for tag in set(tags) if tag in "ABCD"], decoding.beams

    def rank(tokens, total):
        text = Pieces().decode(tokens, True)
        penalty = np.mean([(mcs(tag, text) - mmcs(tag)) ** 2 for tag in tags] or [0])
        return (1 - alpha) * total / len(tokens) ** decoding.length_penalty / 20 - alpha * penalty / 1.5

    beams, finished = [([], 0.0)], []
    for length in range(1, decoding.max_tokens + 1):
        grown = [
            ([*tokens, token], total + value)
            for tokens, total in beams
            for value, token in zip(
                *(each.tolist() for each in log_probs(seed, row, tokens).topk(2 * width)), strict=True
            )
        ]
        grown.sort(key=lambda each: -rank(*each))
        finished += [each for each in grown[:width] if each[0][-1] == 0 or length == decoding.max_tokens]
        finished = sorted(finished, key=lambda each: -rank(*each))[:width]
        beams = [each for each in grown if each[0][-1] != 0][:width]
        if rank(*beams[0]) <= (rank(*finished[-1]) if len(finished) == width else -math.inf):
            break
    return finished[0][0], rank(*finished[0])


def learnt():
    return learn(CAPTIONS, NAMES, lambda wanted: {word: vector(word) for word in wanted})


def dmmcs():
    return Dmmcs(learnt(), Pieces())


@pytest.fixture(scope="module")
def statistics():
    return Statistics.from_bytes(learnt().to_bytes())


def test_medians_follow_the_definition(statistics):
    assert statistics.tags == ["A", "B", "C", "D"]
    assert statistics.medians == pytest.approx([mmcs(tag) for tag in "ABCD"], abs=1e-6)


TAGS = st.lists(st.lists(st.sampled_from("ABCDEZ"), max_size=4), min_size=1, max_size=3)


@settings(max_examples=30)
@given(
    st.integers(0, 999), TAGS, st.sampled_from([0.1, 0.3, 0.9]), st.integers(1, 3), st.sampled_from([0, 1.0])
)
def test_guided_search_equals_the_formula_on_decoded_text(
    statistics, seed, tags, alpha, beams, length_penalty
):
    decoding = Decoding(beams=beams, max_tokens=7, length_penalty=length_penalty)
    found = search(Table(seed, len(tags)), decoding, [], Dmmcs(statistics, Pieces()).guide(tags, alpha))
    for row, (best,) in enumerate(found):
        tokens, score = slow_search(seed, row, tags[row], alpha, decoding)
        assert (best.tokens, best.score / 20) == (tokens, pytest.approx(score, abs=1e-5))


@settings(max_examples=30)
@given(st.integers(0, 999), TAGS, st.integers(2, 4))
def test_alpha_0_is_plain_beam_search(statistics, seed, tags, beams):
    decoding = Decoding(beams=beams, candidates=beams, max_tokens=9, no_repeat_ngram=2, min_tokens=2)
    guide = Dmmcs(statistics, Pieces()).guide(tags, 0)
    assert search(Table(seed, len(tags)), decoding, [], guide) == search(Table(seed, len(tags)), decoding, [])


def test_a_real_tokenizers_pieces_spell_the_words_of_the_text(tiny):
    tokenizer, rng = AutoTokenizer.from_pretrained(tiny["t5"].name), np.random.default_rng(0)
    text = " ".join(draw_phantom(rng).caption for _ in range(5)) + " chestnodule,head-scan"
    expected = re.findall(
        r"\w+", tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True).lower()
    )
    numbers = {word: number for number, word in enumerate(sorted(set(expected)), 1)}
    speller, letters, spelt = Speller.of(tokenizer, list(numbers)), torch.tensor(0), []
    for token in [*tokenizer(text)["input_ids"], len(tokenizer) + 5]:
        letters, words = speller.add(letters, torch.tensor(token))
        *closed, last = words.tolist()
        spelt += filter(None, closed)
    assert [*spelt, last] == [numbers[word] for word in expected]


@pytest.mark.parametrize("kind", ["text", "word2vec", "fasttext"])
def test_vector_files_are_read_in_their_format_only(kind, tmp_path):
    from gensim.models import fasttext

    sentences = [["Chest", "nodule", "cyst"]] * 3
    model = fasttext.FastText(sentences, vector_size=4, min_count=1, bucket=50, workers=1)
    if kind == "fasttext":
        fasttext.save_facebook_model(model, str(tmp_path / "v"))
    else:
        model.wv.save_word2vec_format(str(tmp_path / "v"), binary=kind == "word2vec")
    found = read_vectors(tmp_path / "v", kind, ["chest", "nodule", "nodules"])
    assert found["nodule"] == pytest.approx(model.wv["nodule"], abs=1e-6)
    assert set(found) == {"chest", "nodule"} | ({"nodules"} if kind == "fasttext" else set())
    with pytest.raises(InputError, match="Set `format`"):
        read_vectors(tmp_path / "v", "fasttext" if kind == "text" else "text", ["chest"])
