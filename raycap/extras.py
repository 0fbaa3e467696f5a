"""Optional packages, and how to install one that is missing."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from raycap.errors import InputError

# These repeat pyproject.toml, because a submitted job's nodes have raycap's source and not its metadata.
EXTRAS = {
    "aws": ["boto3", "s3fs"],
    "azure": ["adlfs"],
    "endpoint": ["openai>=2.0"],
    "gcs": ["gcsfs"],
    "mlflow": ["mlflow-skinny"],
    "nf4": ["bitsandbytes>=0.48"],
    "open-clip": ["open-clip-torch>=3.0"],
    "s3": ["s3fs"],
    "serve": ["fastapi-offline>=1.7", "python-multipart>=0.0.20", "ray[serve]>=2.61,<2.62"],
    "smolvlm2": ["num2words"],
    "umls": ["medcat[spacy]>=2.0"],
    "wandb": ["wandb"],
    "word-vectors": ["gensim>=4.4"],
}
FAISS_GPU_BUILDS = ("faiss-gpu", "faiss-gpu-cu12", "faiss-gpu-cuvs")


def how_to_install(extra: str) -> str:
    """It names the packages themselves, which works however raycap was installed."""
    return f"Install raycap[{extra}] on every node: `{shlex.join(['pip', 'install', *EXTRAS[extra]])}`"


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Goes around the import of an extra's package."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs a package that is missing ({error}). {how_to_install(extra)}."
        ) from error
