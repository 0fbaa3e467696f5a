"""Names a published model exactly: a hub repository at one commit, a folder, or a checkpoint file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raycap.errors import InputError

OPEN_CLIP_CONFIG = "open_clip_config.json"
_CONFIGS = ("config.json", OPEN_CLIP_CONFIG)
_CHECKPOINTS = (".bin", ".ckpt", ".dat", ".pt", ".pth", ".safetensors", ".zip")
_MEDCAT_CARD = "model_card.json"


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_file(self) -> bool:
        return Path(self.name).is_file()

    @property
    def timm_name(self) -> str:
        if self.is_folder:
            return f"local-dir:{self.name}"
        return f"hf-hub:{self.name}" + (f"@{self.revision}" if self.revision else "")


def resolve(name: str) -> Source:
    """Pin `owner/model`, `owner/model@revision`, a timm name, a folder or a checkpoint file.

    A model in the local cache is taken at the cached commit, without asking the hub. Some published
    checkpoints have no config.json, so a loader that needs one asks `config_path`.
    """
    place = Path(name).expanduser()
    if place.is_dir():
        has_card = any((place / card).is_file() for card in (*_CONFIGS, _MEDCAT_CARD))
        if not has_card and not any(file.suffix in _CHECKPOINTS for file in place.rglob("*")):
            raise InputError(f"The model folder {name} has no config.json, and no checkpoint.")
        return Source(str(place.resolve()))
    if place.is_file():
        if place.suffix not in _CHECKPOINTS:
            raise InputError(f"{name} is not a checkpoint ({', '.join(_CHECKPOINTS)}) or a model folder.")
        # A file in the hub's cache is a link to a blob that has no suffix.
        return Source(str(place.parent.resolve() / place.name))
    if name.startswith((".", "/", "~")):
        raise InputError(f"The model folder {name} does not exist.")

    repository, _, revision = name.partition("@")
    if "/" not in repository:
        repository = _timm_repository(repository)
    with loading(name):
        return Source(repository, _commit(Source(repository, revision or None)))


def _commit(source: Source) -> str:
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.file_download import repo_folder_name

    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=source.name, repo_type="model"))
    branch = cache / "refs" / (source.revision or "main")
    commit = branch.read_text().strip() if branch.is_file() else source.revision
    if commit and (cache / "snapshots" / commit).is_dir():
        return commit
    try:
        return config_path(source).parent.name
    except EntryNotFoundError:
        # Every repository on the hub has this file.
        return Path(hf_hub_download(source.name, ".gitattributes", revision=source.revision)).parent.name


def file_of(source: Source, name: str) -> Path:
    """One file of a model, downloaded if need be. A source that is a file stands for its checkpoint."""
    from huggingface_hub import hf_hub_download

    if source.is_file:
        return Path(source.name)
    if not source.is_folder:
        return Path(hf_hub_download(source.name, name, revision=source.revision))
    if not Path(source.name, name).is_file():
        raise InputError(f"The model folder {source.name} has no {name}.")
    return Path(source.name, name)


def config_path(source: Source) -> Path:
    """The model's config.json, or else its open_clip one."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    if source.is_file:
        raise InputError(f"{source.name} is a file. Name the model's folder, which holds its config.json.")
    for config in _CONFIGS:
        if source.is_folder and Path(source.name, config).is_file():
            return Path(source.name, config)
        if not source.is_folder and isinstance(
            cached := try_to_load_from_cache(source.name, config, revision=source.revision), str
        ):
            return Path(cached)
    if source.is_folder:
        raise InputError(f"The model folder {source.name} has no config.json.")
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
