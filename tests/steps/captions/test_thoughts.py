"""Reasoning models in every step that writes or learns captions."""

import csv
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import raycap
from raycap.captions.settings import Viewing
from raycap.captions.vlm.families import load_captioner
from raycap.chat.templates import conversation
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.phantoms import write_phantoms
from raycap.corpus.tables.labels import read_captions
from raycap.pretrained import Source
from raycap.steps.captions.import_captions import ImportCaptions
from raycap.steps.captions.train_captioner import TrainCaptioner
from raycap.thoughts import answer_in
from tests.models.test_checkpoints import captioned, described, run
from tests.tiny_vlms import SIDE, tiny_vlm

CAPTION = "Chest X-ray."
QWEN, GEMMA = ["<think>", "</think>"], ["<unused94>", "<unused95>"]
EMPTY = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write_phantoms(folder := tmp_path_factory.mktemp("few"), {"train": 4, "valid": 2, "test": 2})
    return folder


@pytest.fixture
def thinker(tmp_path, tmp_path_factory):
    def make(cue="", answer="", marks=QWEN, special=False, follows=()):
        """`follows` pairs a token with the one that the model then writes. After any other it says `A`."""
        folder = Path(shutil.copytree(tiny_vlm("qwen3_vl", tmp_path_factory), tmp_path / "model"))
        processor = AutoProcessor.from_pretrained(folder)
        model, tokenizer = AutoModelForImageTextToText.from_pretrained(folder), processor.tokenizer
        tokenizer.add_tokens(marks, special_tokens=special)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        said = f"{{{{ {answer!r} if turn.role == 'assistant' else '' }}}}{{% for part"
        processor.chat_template = processor.chat_template.replace("{% for part", said)
        processor.chat_template += f"{{% if add_generation_prompt %}}{{{{ {cue!r} }}}}{{% endif %}}\n"
        if follows:
            _script(model, tokenizer, dict(follows))
        for part in (model, processor):
            part.save_pretrained(folder)
        return folder

    return make


@torch.no_grad()
def _script(model, tokenizer, follows):
    """With its layers silenced, the model's next token depends only on its last."""
    for layer in model.get_decoder().layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    table, head = model.get_input_embeddings().weight.zero_(), model.lm_head.weight.zero_()
    table[:, 0] = head[tokenizer.convert_tokens_to_ids("A"), 0] = 5
    for axis, pair in enumerate(follows.items(), 1):
        before, after = (tokenizer.encode(each, add_special_tokens=False)[-1] for each in pair)
        table[before] = torch.eye(table.shape[1])[axis]
        head[after, axis] = 5


def submitted(out):
    return set(read_captions(out / "captions/submission.csv").values())


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>a</think> b", "b"),
        ("a</think>\n\nb", "b"),
        ("b <think>a", "b"),
        ("<unused94>thought\na<unused95>b", "b"),
        ("<unused94>thought\na", ""),
        ("<|channel>thought\na<channel|>b", "b"),
        ("[THINK]a[/THINK]b", "b"),
        ("We think <5 mm.", "We think <5 mm."),
    ],
)
def test_only_the_answer_is_kept(reply, answer):
    assert answer_in(reply) == answer


@pytest.mark.parametrize(
    ("cue", "answer"),
    [("<think>\n", EMPTY), ("<think>\n", ""), ("", EMPTY), (EMPTY, EMPTY)],
    ids=["opens", "opens-and-drops", "hybrid", "closed"],
)
def test_a_templates_thought_is_in_the_prompt_and_not_in_the_target(thinker, tmp_path, cue, answer):
    model = load_captioner(source := Source(str(thinker(cue, answer))), Viewing(), SIDE, torch.float32)
    decode = model.text.tokenizer.decode
    assert decode(model.text.targets([CAPTION], 99)[0]).lstrip() == f"{CAPTION}<|im_end|>"
    prompt = model.text.prompts(["Say."], [((SIDE, SIDE),)])["prompt"][0]
    assert decode(prompt).endswith(ending := f"Say.<|im_end|>\n<|im_start|>assistant\n{EMPTY}")

    model.save(source, tmp_path / "export")
    again = load_captioner(Source(str(tmp_path / "export")), Viewing(), SIDE, torch.float32).text.processor
    for processor in (AutoProcessor.from_pretrained(tmp_path / "export"), again):
        assert conversation(processor, "Say.").endswith(ending)


ANSWERS = [("<unused95>", "B"), ("B", "<|im_end|>")]
THINKS = [("\n", "<unused94>"), *ANSWERS]


@pytest.mark.parametrize("steps", [described, captioned])
@pytest.mark.parametrize(
    "model",
    [
        {"marks": GEMMA, "special": True, "follows": [*THINKS, ("A", "<unused95>")]},
        {"marks": GEMMA, "follows": THINKS},
        {"cue": "<unused94>thought\n", "marks": GEMMA, "follows": ANSWERS},
    ],
    ids=["ends-its-thought", "thinks-on", "begins-in-a-thought"],
)
def test_a_model_that_thinks_submits_its_answer(direct, thinker, corpus, tmp_path, steps, model):
    run(steps(thinker(**model)), corpus, tmp_path / "run")
    assert submitted(tmp_path / "run") == {"B"}


def trained(model, epochs):
    train = {"epochs": epochs, "learning_rate": 0.02, "batch_size": 4}
    steps = captioned(model)
    steps["captions"] |= {"model": "captioner", "max_tokens": 12}
    return {
        "captioner": {"use": "train_captioner", "features": "vision", "recipe": "full", "train": train}
    } | steps


def with_captions(corpus, folder, caption):
    for table in Path(shutil.copytree(corpus, folder)).glob("*_captions.csv"):
        rows = [("ID", "Caption"), *((key, caption) for key in read_captions(table))]
        with table.open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return folder


@pytest.mark.slow
def test_a_thinking_model_learns_the_captions_alone(direct, thinker, corpus, tmp_path):
    data = with_captions(corpus, tmp_path / "data", f"<think>A bone?</think>\n{CAPTION}")
    run(trained(thinker("<think>\n", EMPTY), 30), data, tmp_path / "run")
    assert submitted(tmp_path / "run") == {CAPTION}


def test_a_corpus_loses_its_captions_thoughts(corpus, tmp_path):
    data = with_captions(corpus, tmp_path / "data", f"<unused94>thought\nA bone?<unused95>{CAPTION}")
    assert set(open_corpus(data).splits["train"].captions.values()) == {CAPTION}


@pytest.mark.parametrize("thought", ["<think>A bone?</think>", ""])
def test_only_stored_captions_that_hold_a_thought_are_made_again(direct, corpus, tmp_path, thought):
    tables = with_captions(corpus, tmp_path / "theirs", thought + CAPTION).glob("*_captions.csv")
    steps = {"captions": {"use": "import_captions", "files": list(map(str, tables))}}
    with (
        mock.patch.object(ImportCaptions, "corrections", ()),
        mock.patch("raycap.steps.captions.import_captions.answer_in", str),
    ):
        run(steps, corpus, tmp_path / "run")
    assert ("captions" in run(steps, corpus, tmp_path / "run")["computed"]) == bool(thought)
    assert submitted(tmp_path / "run") == {CAPTION}


@pytest.mark.slow
@pytest.mark.parametrize("cue", ["<think>\n", ""])
def test_only_a_captioner_with_a_thinking_template_is_trained_again(direct, thinker, corpus, tmp_path, cue):
    job = {"device": "cpu", "steps": {"pixels": {"use": "decode", "size": SIDE}} | trained(thinker(cue), 1)}
    with mock.patch.object(TrainCaptioner, "corrections", ()):
        raycap.run(job, data=corpus, out=tmp_path / "run")
    again = raycap.run(job, data=corpus, out=tmp_path / "run")["computed"]
    assert again == (["captioner", "captions", "captions:score"] if cue else [])
