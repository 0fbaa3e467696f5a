"""Writes one trained step's model, and raycap.json, which says how the run used it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from raycap.captions.settings import THINNEST
from raycap.decoding.settings import Decoding
from raycap.job.graph import Graph
from raycap.pretrained import Source, config_path
from raycap.prompt_templates import fields_of, fill
from raycap.steps.captions.caption import Caption
from raycap.steps.captions.train_captioner import taught
from raycap.steps.captions.vision_tokens import has_own_shape
from raycap.steps.concepts.concept_training import ConceptTraining
from raycap.steps.concepts.tag import Tag
from raycap.steps.concepts.threshold import Threshold
from raycap.steps.core.contract import Node
from raycap.steps.images.decode import Decode, decoder_of
from raycap.steps.images.embed import Embed
from raycap.steps.refiners.train_rewriter import TrainRewriter
from raycap.store.folder import Folder

ABOUT = "raycap.json"
ONNX = "model.onnx"

About = dict[str, Any]
"""`kind` is timm, torch, merged, adapter or rewriter. `notes` tell how the files fall short of the run."""


def write_model(node: Node, graph: Graph, names: Mapping[str, str], folder: Path, adapter: bool) -> About:
    import torch

    folder.mkdir()
    with torch.random.fork_rng(devices=[]):
        if node.step.yields == "captioner":
            about = _captioner(node, graph, folder, adapter)
        elif node.step.yields == "rewriter":
            about = _rewriter(node, graph, folder)
        else:
            about = _tagger(node, graph, names, folder)
    Folder(folder).write_record(ABOUT, about)
    return about


def _user_of(node: Node, graph: Graph, kind: type) -> Node | None:
    """The step of this kind that takes the node: the submitted one, or else the job's first."""
    users = [each for each in graph.nodes.values() if isinstance(each.step, kind) and node in each.parents]
    return next((each for each in users if each in graph.submitted.values()), users[0] if users else None)


def _preprocessing(pixels: Node) -> tuple[About, list[str]]:
    settings = decoder_of(pixels).model_dump(mode="json", exclude={"use", "resources"})
    notes = [
        f"In the run, images also went through the step `{each.name}`, which the example leaves out."
        for each in pixels.lineage()
        if not isinstance(each.step, Decode)
    ]
    if settings["window"] or settings["views"] not in (None, 1) or settings["draft"]:
        notes.append(
            "The example leaves out the run's `window`, `views` or `draft`, which `raycap.load` applies."
        )
    return {"preprocessing": settings | {"resample": "bicubic"}}, notes


def _tagger(node: Node, graph: Graph, names: Mapping[str, str], folder: Path) -> About:
    from raycap.concepts.taggers.onnx_export import NotExported, exported

    model, cuis = cast(ConceptTraining, node.step).trained(node).eval(), node.fit.facts["vocabulary"]
    about: About = {
        "kind": _save_tagger(node, model, folder),
        "labels": [{"cui": cui, "name": names.get(cui)} for cui in cuis],
        **_cutting(node, graph),
        "onnx": None,
    }
    # The thresholds belong to the pixels that the run predicted from, which need not be training's.
    user = _user_of(node, graph, Tag)
    rows = user.input("images") if user else node.input(cast(ConceptTraining, node.step).rows_field)
    if node.step.yields != "tagger" or not (rows.step.yields == "pixels" or type(rows.step) is Embed):
        return about | {"notes": ["It has no ONNX form, so only `raycap.load` runs it."]}
    if isinstance(rows.step, Embed):
        from torch import nn

        from raycap.retrieval.encoders import load_encoder

        model = nn.Sequential(load_encoder(rows.models["model"], rows.step.pooling), model)
        rows = rows.input("images")
    preprocessing, notes = _preprocessing(rows)
    if user and cast(Tag, user.step).precision == "int8":
        notes.append("The run tagged in int8, as `raycap.load` does. This graph is in fp32.")
    try:
        (folder / ONNX).write_bytes(exported(model, decoder_of(rows).size))
    except NotExported as reason:
        return about | preprocessing | {"notes": [f"It has no ONNX form, since exporting fails: {reason}"]}
    return about | preprocessing | {"onnx": ONNX, "notes": notes}


def _save_tagger(node: Node, model: Any, folder: Path) -> str:
    from safetensors.torch import save_file

    weights = {name: each.contiguous().clone() for name, each in model.state_dict().items()}
    if "architecture" not in getattr(getattr(model, "backbone", None), "pretrained_cfg", ()):
        save_file(weights, folder / "model.safetensors")
        return "torch"
    from timm.models import save_for_hf

    sources = [each.models["backbone"] for each in node.lineage() if "backbone" in each.models]
    arguments = json.loads(config_path(sources[0]).read_text()).get("model_args") if sources else None
    save_for_hf(model.backbone, folder, model_args=arguments, safe_serialization=True)
    rest = {name: each for name, each in weights.items() if not name.startswith("backbone.")}
    save_file(rest, folder / "head.safetensors")
    return "timm"


def _cutting(node: Node, graph: Graph) -> About:
    """A threshold for each label, if the job cuts this tagger's own scores."""
    scores = _user_of(node, graph, Tag)
    if not (cutter := scores and _user_of(scores, graph, Threshold)):
        return {"thresholds": None}
    step, cuis = cast(Threshold, cutter.step), node.fit.facts["vocabulary"]
    thresholds = np.broadcast_to(step.limits(cutter, cuis), len(cuis)).tolist()
    return {"thresholds": thresholds, "never_empty": step.never_empty}


def _captioner(node: Node, graph: Graph, folder: Path, adapter: bool) -> About:
    from raycap.models.configs import transformers_config
    from raycap.steps.captions.export import save_captioner

    save_captioner(node, folder, adapter)
    user = _user_of(node, graph, Caption)
    tokens = (user or node).input("features")
    caption = cast(Caption, user.step) if user else None
    preprocessing, notes = _preprocessing(tokens.input("images"))
    source = tokens.input("model").models["model"] if adapter else Source(str(folder))
    config = transformers_config(source)
    if user and (more := sorted(user.inputs.keys() - {"model", "features", "dmmcs.statistics"})):
        notes.append(
            f"The step `{user.name}` also gave it `{'`, `'.join(more)}`, which only `raycap.load` does. "
            "transformers alone writes other captions."
        )
    if adapter and getattr(node.step, "quantize", None):
        notes.append("It was trained on a base model in 4 bits (nf4), which the example does not quantise.")
    elif caption and caption.quantize and not getattr(node.step, "quantize", None):
        notes.append(f"The run captioned in {caption.quantize}, as `raycap.load` does. The example does not.")
    prompt = (caption and caption.prompt) or taught(node)[0]
    if fields := [f"`{{{name}}}`" for name in sorted(fields_of(prompt))]:
        notes.append(
            f"Replace {', '.join(fields)} in its prompt with each study's text, on one line, or "
            "with `none` if that is blank. The example does not."
        )
    settings, language = caption or Decoding(), config.get_text_config()
    continues = not getattr(language, "is_encoder_decoder", False)
    return {
        "kind": "adapter" if adapter else "merged",
        "architecture": config.model_type,
        "prompt": prompt if fields else fill(prompt),
        "continues_prompt": continues,
        "penalises_repeats": bool(settings.repetition_penalty != 1 or settings.no_repeat_ngram),
        "thinnest_crop": THINNEST if has_own_shape(tokens) else None,
        **preprocessing,
        "notes": notes + _write_decoding(settings, language, folder),
    }


def _rewriter(node: Node, graph: Graph, folder: Path) -> About:
    from raycap.models.devices import Device

    step = cast(TrainRewriter, node.step)
    rewriter, user = step.trained(node, Device.choose(False, "fp32")), _user_of(node, graph, Decoding)
    rewriter.model.save_pretrained(folder)
    rewriter.tokenizer.save_pretrained(folder)
    notes = _write_decoding(
        cast(Decoding, user.step) if user else step.decoding, rewriter.model.config, folder
    )
    return {"kind": "rewriter", "prompt": step.prompt, "notes": notes}


def _write_decoding(settings: Decoding, language: Any, folder: Path) -> list[str]:
    """Of the base model's own settings only its tokens stay, since any other would change the text."""
    from transformers import GenerationConfig

    from raycap.captions.generate import generate_options

    file = folder / "generation_config.json"
    saved = json.loads(file.read_text()) if file.exists() else {}
    tokens = {
        name: saved.get(name, getattr(language, name, None))
        for name in (f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start"))
    }
    GenerationConfig(**tokens, **generate_options(settings)).save_pretrained(folder)
    if settings.sample or settings.groups > 1:
        return ["The run sampled, or searched in groups. transformers does that in another way."]
    return []
