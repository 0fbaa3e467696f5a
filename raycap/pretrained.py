"""Names a published model exactly: a hub repository at one commit, or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raycap.errors import InputError

OPEN_CLIP_CONFIG = "open_clip_config.json"
_CONFIGS = ("config.json", OPEN_CLIP_CONFIG)


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def timm_name(self) -> str:
        if self.is_folder:
            return f"local-dir:{self.name}"
        return f"hf-hub:{self.name}" + (f"@{self.revision}" if self.revision else "")


def resolve(name: str) -> Source:
    """Pin `owner/model`, `owner/model@revision`, a timm name or a folder.

    A model in the local cache is taken at the cached commit, without asking the hub.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not any((folder / config).is_file() for config in _CONFIGS):
            raise InputError(f"The model folder {name} has no config.json.")
        return Source(str(folder.resolve()))
    if name.startswith((".", "/", "~")):
        raise InputError(f"The model folder {name} does not exist.")

    repository, _, revision = name.partition("@")
    if "/" not in repository:
        repository = _timm_repository(repository)
    with loading(name):
        return Source(repository, config_path(Source(repository, revision or None)).parent.name)


def config_path(source: Source) -> Path:
    """The model's config.json, or else its open_clip one."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    for config in _CONFIGS:
        if source.is_folder and Path(source.name, config).is_file():
            return Path(source.name, config)
        if not source.is_folder and isinstance(
            cached := try_to_load_from_cache(source.name, config, revision=source.revision), str
        ):
            return Path(cached)
    try:
        return Path(hf_hub_download(source.name, _CONFIGS[0], revision=source.revision))
    except EntryNotFoundError:
        return Path(hf_hub_download(source.name, OPEN_CLIP_CONFIG, revision=source.revision))


def _timm_repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"
    import timm

    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise InputError(f"'{name}' is not a folder, a timm model with weights, or a hub name (owner/model).")
    return str(config.hf_hub_id)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read a model into advice."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        yield
    except (OSError, ValueError, EntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the model {name}: {cause}\nCheck the name, sign in with `hf auth login` if the "
            "model is gated, or name a folder that holds it."
        ) from error
