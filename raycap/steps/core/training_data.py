"""Names the files in which the built-in steps' fits keep something of single training images."""

from raycap.steps.core.own_patient import PATIENTS_FILE

OF_IMAGES = {
    "captions.json": "captions",
    "labels.json": "concepts",
    "topics.json": "concepts",
    "index.safetensors": "embeddings",
    "ridge.safetensors": "embeddings",
    "parts.json": "IDs",
    PATIENTS_FILE: "patient digests",
}
TEXTS = "texts.json"
"""It holds training captions if it has `references`."""
