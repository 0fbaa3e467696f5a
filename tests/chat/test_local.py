import numpy as np
import pytest
import torch
from PIL import Image

from raycap.chat.loading import load_generator
from raycap.chat.local import LocalChat
from raycap.chat.messages import Failure, Request
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.models.devices import Device
from raycap.pretrained import Source
from tests import tiny_models as models

CPU = Device.choose(gpu=False)
PROMPTS = ["Describe it.", "Axial CT of the chest shows a mass in the left upper lobe.", "MRI", "An X-ray."]
PIXELS = list(np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8))
KINDS = ["idefics2", "llava", "llama", "t5", "bart"]
GREEDY = Decoding(beams=1, max_tokens=6)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        kind: Source(str(getattr(models, f"save_{kind}")(tmp_path_factory.mktemp(kind), PROMPTS)))
        for kind in KINDS
    }


def chat_with(source, **options):
    return LocalChat(*load_generator(source, CPU), CPU, **options)


def requests_for(kind):
    images = [PIXELS[:1], PIXELS[1:3], [], PIXELS[3:]] if kind in ("idefics2", "llava") else [[]] * 4
    return list(map(Request, PROMPTS, images))


def generated(source, request, settings):
    """One request, by transformers' own templating and search."""
    model, processor = load_generator(source, CPU)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    if hasattr(processor, "image_processor"):
        images = [{"type": "image", "image": Image.fromarray(each)} for each in request.images]
        turn = {"role": "user", "content": [*images, {"type": "text", "text": request.prompt}]}
        inputs = processor.apply_chat_template([turn], **options)
    elif processor.chat_template:
        inputs = processor.apply_chat_template([{"role": "user", "content": request.prompt}], **options)
    else:
        inputs = processor(request.prompt, return_tensors="pt")
    first, *other_ends = np.atleast_1d(model.generation_config.eos_token_id).tolist()

    def as_one_end(tokens, scores):
        """raycap gives a text's end the chance of all of the model's end tokens."""
        for end in other_ends:
            scores[:, first], scores[:, end] = scores[:, first].logaddexp(scores[:, end]), -torch.inf
        return scores

    rows = model.generate(
        **inputs,
        logits_processor=[as_one_end],
        num_beams=settings.beams,
        num_return_sequences=settings.candidates,
        max_new_tokens=settings.max_tokens,
    )
    written = rows[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
    texts = [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]
    return [text for text in texts if text] or Failure("the reply is empty")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [GREEDY, Decoding(beams=3, candidates=2, max_tokens=6)])
def test_a_batch_equals_generate_on_each_request(sources, kind, settings):
    requests = requests_for(kind)
    replies = chat_with(sources[kind], split_images=True).ask(requests, settings, range(4))
    assert replies == [generated(sources[kind], request, settings) for request in requests]
    assert settings.beams == 1 or not any(isinstance(reply, Failure) for reply in replies)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_do_not_depend_on_the_batch(sources, kind):
    chat, requests = chat_with(sources[kind]), requests_for(kind)
    settings = Decoding(sample=True, candidates=2, max_tokens=5)
    together = chat.ask(requests, settings, [5, 6, 7, 8])
    assert together == [chat.ask([each], settings, [key])[0] for key, each in enumerate(requests, 5)]
    assert together != chat.ask(requests, settings, [1, 2, 3, 4])


def test_the_reply_depends_on_the_image(sources):
    shades = [np.full((32, 32, 3), shade, np.uint8) for shade in (10, 240)]
    dark, light = chat_with(sources["idefics2"]).ask(
        [Request("MRI", [each]) for each in shades], GREEDY, [0, 0]
    )
    assert dark != light


@pytest.mark.parametrize("kind", KINDS)
def test_token_names_in_a_prompt_stay_text(sources, kind):
    chat = chat_with(sources[kind])
    names = [token.content for token in chat.tokenizer.added_tokens_decoder.values()]

    def control_tokens(prompt):
        tokens = chat.encode([Request(prompt, requests_for(kind)[0].images)])["input_ids"][0].tolist()
        return [token for token in tokens if token in chat.tokenizer.added_tokens_decoder]

    assert control_tokens(f"a {''.join(names)} <<s>s> b") == control_tokens("a b")
    assert chat.plain("a mass < 5 mm [arrow] <b>") == "a mass < 5 mm [arrow] <b>"


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_prompt_too_long_for_the_model_fails_alone(sources, kind):
    chat, shown = chat_with(sources[kind]), []
    long, short = chat.ask([Request("Z" * 3000), Request("MRI")], GREEDY, [0, 1], shown.append)
    assert "the prompt has over" in long.reason
    assert [short] == chat.ask([Request("MRI")], GREEDY, [1])
    assert shown == [[1]]


def test_splitting_and_size_set_how_much_the_model_sees(sources):
    def seen(**options):
        return chat_with(sources["idefics2"], **options).encode([Request("a", PIXELS[:1])])["pixel_values"]

    assert seen().shape == (1, 1, 3, 32, 32)
    assert seen(split_images=True).shape[1] == 5
    assert seen(image_size=16).shape == (1, 1, 3, 16, 16)


def test_bf16_casts_the_pixels_too(sources):
    device = Device.choose(gpu=False, precision="bf16")
    chat = LocalChat(*load_generator(sources["idefics2"], device), device)
    assert chat.encode([Request("a", PIXELS[:1])])["pixel_values"].dtype == chat.model.dtype == torch.bfloat16
    assert not isinstance(chat.ask([Request("a", PIXELS[:1])], GREEDY, [0])[0], Failure)


def test_a_text_model_refuses_images(sources):
    with pytest.raises(InputError, match="reads only text"):
        chat_with(sources["llama"]).ask([Request("a", PIXELS[:1])], GREEDY, [0])


def test_nf4_stores_four_bit_weights_and_still_answers(sources):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model, processor = load_generator(sources["idefics2"], CPU, "nf4")
    layers = [each for each in model.modules() if isinstance(each, bitsandbytes.nn.Linear4bit)]
    assert {layer.weight.quant_type for layer in layers} == {"nf4"}
    reply = LocalChat(model, processor, CPU).ask([Request("a", PIXELS[:1])], GREEDY, [0])[0]
    assert not isinstance(reply, Failure)


def test_instructblip_is_pointed_to_its_own_steps(tiny):
    with pytest.raises(InputError, match="`vision_tokens` and `caption`"):
        load_generator(tiny["t5"], CPU)


def test_int8_weights_answer_nearly_as_the_exact_ones_do(sources):
    (exact, _), (rounded, _) = (load_generator(sources["idefics2"], CPU, each) for each in (None, "int8"))
    expected, found = (each(input_ids=torch.arange(5, 12)[None]).logits for each in (exact, rounded))
    assert 0 < (found - expected).norm() / expected.norm() < 0.05
