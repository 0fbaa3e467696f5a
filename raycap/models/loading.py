"""Loads every transformers and timm model, and refuses a checkpoint that would leave a weight random.

Both libraries only log that they have made up the weights that a checkpoint lacks.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from logging import INFO, LogRecord, getLogger
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from raycap.errors import InputError, sample
from raycap.pretrained import (
    WHOLE_WEIGHTS,
    Incomplete,
    Source,
    folder_of,
    load_tokenizer,
    loading,
    require_vocabulary,
)

POOLER = r"(^|\.)pooler\."
BESIDE_VISION = rf"{POOLER}|mask_token$|^(text|logit)_"
"""What an image's vector can do without."""
BESIDE_FEATURES = rf"{BESIDE_VISION}|(^|\.)(head|visual_projection)\."
"""What the features before any pooling can do without."""
_COMPUTED = r"(num_batches_tracked|position_ids|relative_position_index)$"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_ASKED = "Asked"
_TIMM = Lock()


class Loaded(NamedTuple):
    model: Any
    missing: list[str]
    """Those of the spare weights that are random."""


def load_model(kind: Any, source: Source, spare: str = "", apart: bool = False, **options: Any) -> Loaded:
    """`kind` is a transformers class, and `options` are those of its `from_pretrained`.

    Only weights that match the pattern `spare` may be missing. An adapter is added into its base's weights.
    With `apart`, the language model keeps it beside them, where bf16 cannot round it away.
    """
    from raycap.models.published_adapters import add_adapter, finish_adapter

    whole = source.whole
    with _quietly():
        with loading(whole.name):
            model, report = kind.from_pretrained(
                None if "state_dict" in options else whole.name,
                revision=whole.revision,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # Else it fetches code that no job names from the hub, and runs it.
                **options,
            )
        _require_whole(whole, report, spare)
        if source.base:
            _require_whole(source, add_adapter(model, source), "")
    # transformers adds an adapter by itself if it lies in the model's own folder.
    if getattr(model, "peft_config", None) and not getattr(model, "is_quantized", False):
        finish_adapter(model, source, apart, options.get("dtype"))
    return Loaded(model, sorted(report["missing_keys"]))


def whole_model(kind: Any, source: Source, spare: str = "", apart: bool = False, **options: Any) -> Any:
    return load_model(kind, source, spare, apart, **options).model


def _require_whole(source: Source, report: Mapping[str, Any], spare: str) -> None:
    allowed = re.compile("|".join(filter(None, (_COMPUTED, spare))))
    missing = sorted(name for name in report["missing_keys"] if not allowed.search(name))
    unused = sorted(report["unexpected_keys"])
    if adapters := [name for name in unused if ".lora_" in name]:
        advice = (
            "Was it trained on another base?" if source.base else "Merge them, or save the adapter alone."
        )
        raise Incomplete(
            f"{source.name} holds LoRA weights that no layer takes: {sample(adapters, 3)}. {advice}"
        )
    if missing:
        others = f" It has {len(unused):,} of other names, such as {unused[0]}." if unused else ""
        raise Incomplete(
            f"{source.name} lacks these weights, which would be left random: {sample(missing, 3)}.{others} "
            "Copy, merge or save the model again."
        )
    for name, stored, expected in sorted(report["mismatched_keys"]):
        remedy = "Merge the adapter into its base" if source.base else "Its config.json is another model's"
        raise Incomplete(
            f"{source.name} has the weight {name} in the shape {tuple(stored)}, where the model needs "
            f"{tuple(expected)}. {remedy}."
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' report would list the heads and layers that are left out on purpose."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def timm_model(source: Source) -> Any:
    """Without its classifier. timm then loads leniently, and only its log names the missing weights."""
    import timm

    log, missing = getLogger("timm.models._builder"), list[str]()

    def note(record: LogRecord) -> bool:
        if found := re.match(r"Missing keys \((.*)\)", record.getMessage()):
            missing.extend(found[1].split(", "))
        return record.levelno > INFO

    with _TIMM, ExitStack() as restore, loading(source.name):
        restore.callback(log.setLevel, log.level)
        restore.callback(log.removeFilter, note)
        log.setLevel(INFO)
        log.addFilter(note)
        model = timm.create_model(source.timm_name, pretrained=True, num_classes=0)
    if not source.is_timms_own:
        _require_whole(source, {"missing_keys": missing, "unexpected_keys": (), "mismatched_keys": ()}, "")
    return model


def require_whole_checkpoint(kind: Any, source: Source, config: Any, spare: str) -> None:
    """Raises the `Incomplete` that loading would, from the weights' names and shapes alone."""
    import torch

    # A quantised checkpoint's names are known only to its own library.
    if not getattr(config, "quantization_config", None) and (shapes := _shapes(source.whole)):
        weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        with torch.device("meta"):  # An Auto class takes no weights without a folder.
            built = kind.from_config(deepcopy(config))
        options: dict[str, Any] = {"state_dict": weights, "dtype": torch.float32, "device_map": "meta"}
        load_model(type(built), source, spare, config=built.config, **options)


def _shapes(source: Source) -> dict[str, Any]:
    """From the files' headers, which the hub gives without the rest."""
    from huggingface_hub import get_safetensors_metadata
    from transformers.modeling_utils import load_state_dict

    folder = folder_of(source)
    for name in (name for name in WHOLE_WEIGHTS if (folder / name).is_file()):
        index = json.loads((folder / name).read_bytes())["weight_map"] if name.endswith(".json") else {}
        files = [folder / each for each in set(index.values()) or {name}]
        if all(map(Path.is_file, files)):
            weights = (load_state_dict(str(file), map_location="meta") for file in files)
            return {key: each.shape for part in weights for key, each in part.items()}
    if source.is_folder:
        return {}
    headers = get_safetensors_metadata(source.name, revision=source.revision).files_metadata.values()
    return {key: each.shape for header in headers for key, each in header.tensors.items()}


def image_processor_of(source: Source) -> Any:
    from transformers import AutoImageProcessor

    holder = source.holder_of(*_PROCESSOR_FILES)
    with loading(holder.name):
        return AutoImageProcessor.from_pretrained(holder.name, revision=holder.revision)


def load_processor(source: Source, kind: Any = None) -> Any:
    """An image-text model's. What an adapter's folder lacks comes from its base."""
    from transformers import AutoProcessor

    holder = source.holder_of(*_PROCESSOR_FILES)
    with loading(holder.name):
        processor = (kind or AutoProcessor).from_pretrained(holder.name, revision=holder.revision)
    if not hasattr(processor, "tokenizer"):
        raise InputError(f"{source.name} has no {_PROCESSOR_FILES[0]}. Copy it from the model's base.")
    if holder != source:
        processor.tokenizer = load_tokenizer(source)
    require_vocabulary(processor.tokenizer)
    if not processor.chat_template and processor.tokenizer.chat_template:
        processor.chat_template = processor.tokenizer.chat_template
        if not _shows_images(processor):
            raise InputError(
                f"{source.name} has no chat_template.jinja, and its tokenizer's template has no place for "
                "an image. Copy that file, or chat_template.json, from the model's base."
            )
    return processor


def require_template(processor: Any, name: str) -> None:
    if not processor.chat_template:
        raise InputError(
            f"{name} has no chat template. Name the model's instruct version, or copy chat_template.jinja "
            "from the model that it was made from."
        )


def _shows_images(processor: Any) -> bool:
    from jinja2 import TemplateError

    def rendered(*parts: dict[str, str]) -> str:
        turn = {"role": "user", "content": [*parts, {"type": "text", "text": _ASKED}]}
        return str(processor.apply_chat_template([turn], tokenize=False))

    with suppress(TemplateError, TypeError):
        # A template for text alone fails on a list of parts, drops it, or prints it as Python does.
        shown = rendered({"type": "image"})
        return _ASKED in shown and shown != rendered() and repr(_ASKED) not in shown
    return False
