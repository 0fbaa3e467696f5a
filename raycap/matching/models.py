"""Loads any of the image-text models that raycap knows."""

from pathlib import Path

from raycap.matching.clip import OpenClipMatcher, TransformersMatcher
from raycap.matching.matcher import Matcher
from raycap.matching.settings import MatcherKind
from raycap.pretrained import OPEN_CLIP_CONFIG, Source, config_path, loading

__all__ = ["Matcher", "load_matcher"]


def load_matcher(source: Source, kind: MatcherKind = "auto") -> Matcher:
    """`auto` tells the kind from a folder's files, or from a hub model's name and config."""
    kind = _kind_of(source) if kind == "auto" else kind
    with loading(source.name):
        if kind == "medclip":
            from raycap.matching.medclip import MedClip

            return MedClip(source).eval()
        if kind == "medimageinsight":
            from raycap.matching.medimageinsight import MedImageInsight

            return MedImageInsight(source).eval()
        is_open_clip = config_path(source).name == OPEN_CLIP_CONFIG
        return (OpenClipMatcher if is_open_clip else TransformersMatcher)(source).eval()


def _kind_of(source: Source) -> MatcherKind:
    if (source := source.whole).is_file:
        return "medclip"
    if not source.is_folder:
        return "medimageinsight" if "medimageinsight" in source.name.lower() else "auto"
    folder = Path(source.name)
    if (folder / "vision_model").is_dir() or any(folder.glob("*/vision_model")):
        return "medimageinsight"
    has_config = (folder / "config.json").is_file() or (folder / OPEN_CLIP_CONFIG).is_file()
    return "auto" if has_config else "medclip"
