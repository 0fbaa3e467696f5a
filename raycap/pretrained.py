"""Names a published model exactly: a hub repository at one commit, a folder, or a checkpoint file.

A PEFT adapter is named together with the base model that its adapter_config.json gives.
"""

import json
import os
import pickle
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from typing import Any

from raycap.errors import InputError

OPEN_CLIP_CONFIG = "open_clip_config.json"
WHOLE_WEIGHTS = tuple(
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
)
"""Where transformers looks for a model's weights, in its order."""
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", OPEN_CLIP_CONFIG)
_CHECKPOINTS = (".bin", ".ckpt", ".dat", ".pt", ".pth", ".safetensors", ".th", ".zip")
_MEDCAT_CARD = "model_card.json"
_HUB = "hf-hub:"
_ELSEWHERE = "Where there is a network"


class Unavailable(InputError):
    """A model that cannot be fetched or read."""

    summary: str
    """The message, without the advice that `command` replaces."""
    command: str | None
    """What puts the model in the cache, if the hub may have it."""


class Incomplete(InputError):
    """A checkpoint whose weights are not those that its config describes."""


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None
    base: "Source | None" = None
    """Of an adapter: the model that it adapts."""

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Source":
        return cls(record["name"], record.get("revision"), record.get("base") and cls(**record["base"]))

    def as_record(self) -> dict[str, Any]:
        base = {"base": self.base.as_record()} if self.base else {}
        return {"name": self.name, "revision": self.revision} | base

    @property
    def whole(self) -> "Source":
        """The one that has the config, and all of the weights."""
        return self.base or self

    @property
    def parts(self) -> list["Source"]:
        """Each folder or repository by itself."""
        return [replace(self, base=None), self.base] if self.base else [self]

    def holder_of(self, *files: str) -> "Source":
        """An adapter that has none of these files leaves them to its base."""
        return self if not self.base or any(has_file(self, name) for name in files) else self.base

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_file(self) -> bool:
        return Path(self.name).is_file()

    @property
    def is_timms_own(self) -> bool:
        return self.name.startswith("timm/")

    @property
    def timm_name(self) -> str:
        if self.is_folder:
            if not _has_checkpoint(Path(self.name)):
                raise FileNotFoundError("it holds no weights")  # timm would raise a bare RuntimeError.
            return f"local-dir:{self.name}"
        return _HUB + self.with_revision

    @property
    def with_revision(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")


def resolve(name: str) -> Source:
    """Pin `owner/model`, `owner/model@revision`, a timm name, a folder or a checkpoint file.

    A hub name may have `hf-hub:` before it, as timm and open_clip write it.
    A model in the local cache is taken at the cached commit, without asking the hub. Some published
    checkpoints have no config.json, so a loader that needs one asks `config_path`.
    """
    source = _alone(name)
    return replace(source, base=_base_of(source)) if _is_adapter(source) else source


def _is_adapter(source: Source) -> bool:
    """By the files that pinning has fetched. An adapter's folder may hold a copy of its base's config."""
    folder, own = folder_of(source), WHOLE_WEIGHTS if source.is_folder else _CONFIGS
    return (folder / _ADAPTER_CONFIG).is_file() and not any((folder / name).exists() for name in own)


def _base_of(adapter: Source) -> Source:
    with loading(adapter.name):
        config = dict(json.loads((folder_of(adapter) / _ADAPTER_CONFIG).read_bytes()))
    advice = f"Name the base model as base_model_name_or_path in its {_ADAPTER_CONFIG}."
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise InputError(f"{adapter.name} is an adapter that names no base. {advice}")
    # A relative path started where the training ran, which is often a folder above its output.
    starts = [Path.cwd(), *Path(adapter.name).parents] if adapter.is_folder else []
    near = next((str(start / name) for start in starts if (start / name / _CONFIGS[0]).is_file()), None)
    is_path = name.startswith((".", "/", "~"))
    try:
        base = _alone(near or (name if is_path else Source(name, config.get("revision")).with_revision))
    except InputError as error:
        raise InputError(
            f"{adapter.name} is an adapter, and its base cannot be had. {error}\n{advice}"
        ) from error
    if _is_adapter(base):
        raise InputError(f"{adapter.name} is an adapter whose base, {name}, is an adapter too. {advice}")
    return base


def _alone(name: str) -> Source:
    if name.startswith(_HUB):
        repository, _, revision = name.removeprefix(_HUB).partition("@")
        if repository.count("/") != 1 or not all(repository.split("/")) or repository.startswith((".", "~")):
            raise InputError(f"{name} is not a hub name. Write it as {_HUB}owner/model.")
        return _pinned(Source(repository, revision or None))
    place = Path(os.path.expanduser(name))
    if os.path.isdir(place):
        has_card = any((place / card).is_file() for card in (*_CONFIGS, _MEDCAT_CARD))
        if not has_card and not _has_checkpoint(place):
            raise InputError(f"The model folder {name} has no config.json, and no checkpoint.")
        return Source(str(place.resolve()))
    if os.path.isfile(place):
        if place.suffix not in _CHECKPOINTS:
            raise InputError(f"{name} is not a checkpoint ({', '.join(_CHECKPOINTS)}) or a model folder.")
        # A file in the hub's cache is a link to a blob that has no suffix.
        return Source(str(place.parent.resolve() / place.name))
    repository, _, revision = name.partition("@")
    is_path = name.startswith((".", "/", "~")) or repository.count("/") > 1 or name.endswith("/")
    if is_path or ("/" not in name and name.endswith(_CHECKPOINTS)):
        raise InputError(f"The model folder {name} does not exist. {_looked_at(name)}".strip())

    if "/" not in repository:
        repository = _timm_repository(repository)
    return _pinned(Source(repository, revision or None))


def _pinned(source: Source) -> Source:
    with loading(source.with_revision):
        return Source(source.name, _commit(source))


def checkpoints_of(source: Source) -> list[Path]:
    """The files of weights that are on this machine. For an adapter, those of its base."""
    if source.is_file:
        return [Path(source.name)]
    files = folder_of(source.whole).rglob("*")
    return [file for file in files if file.suffix in _CHECKPOINTS and file.is_file()]


def folder_of(source: Source) -> Path:
    """Where its files are on this machine. A hub's model may have only some of them there yet."""
    if source.is_folder or source.is_file:
        return Path(source.name)
    return _cache_of(source) / "snapshots" / str(source.revision)


def preload(sources: Sequence[Source]) -> None:
    """Does the slow parts of loading that are safe beside a running model.

    Those are importing the models' code, and reading their weights into the page cache. Building a model is
    not among them: transformers changes torch's default number format meanwhile, for all threads.
    """
    for source in sources:
        with suppress(Exception):  # Whatever is wrong with it will be told when it is loaded.
            for file in checkpoints_of(source):
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
            if "architecture" in (config := json.loads(config_path(source).read_bytes())):
                import_module("timm")
            for name in config.get("architectures", ()):
                getattr(import_module("transformers"), name)


def require_weights(source: Source) -> None:
    """Pinning a model takes only its config. Where the hub may be asked, the weights can come later."""
    from huggingface_hub import constants

    for part in source.parts:
        is_pack = Path(part.name, _MEDCAT_CARD).is_file()
        if (part.is_folder or constants.HF_HUB_OFFLINE) and not is_pack and not checkpoints_of(part):
            with loading(part.with_revision):
                raise FileNotFoundError("it holds no weights")


def require_access(source: Source) -> None:
    """This machine must have the model, or be let in by the hub. Nothing is downloaded."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for part in source.parts:
        if part.revision is None and not os.path.exists(part.name):
            raise InputError(f"The model {part.name} is not there. Put it on a disk that all nodes share.")
        if part.revision is not None and not checkpoints_of(part):
            with loading(part.with_revision), suppress(RemoteEntryNotFoundError):
                get_hf_file_metadata(hf_hub_url(part.name, _CONFIGS[0], revision=part.revision))


def _cache_of(source: Source) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=source.name, repo_type="model"))


def _has_checkpoint(folder: Path) -> bool:
    return any(file.suffix in _CHECKPOINTS for file in folder.rglob("*"))


def has_file(source: Source, name: str) -> bool:
    """If the hub has it, it is downloaded into `folder_of(source)`."""
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if not (source.is_folder or constants.HF_HUB_OFFLINE):
        with loading(source.name), suppress(RemoteEntryNotFoundError):
            hf_hub_download(source.name, name, revision=source.revision)
    return (folder_of(source) / name).is_file()


def _commit(source: Source) -> str:
    from huggingface_hub.errors import EntryNotFoundError

    cache = _cache_of(source)
    branch = cache / "refs" / (source.revision or "main")
    commit = branch.read_text().strip() if branch.is_file() else source.revision
    if commit and (cache / "snapshots" / commit).is_dir():
        return commit
    with suppress(EntryNotFoundError):
        return config_path(source).parent.name
    with suppress(EntryNotFoundError):
        return file_of(source, _ADAPTER_CONFIG).parent.name
    # Every repository on the hub has this file.
    return file_of(source, ".gitattributes").parent.name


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

    if (source := source.whole).is_file:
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


def _looked_at(name: str) -> str:
    return "" if name.startswith(("/", "~")) else f"A relative path starts at {Path.cwd()}."


def load_tokenizer(source: Source) -> Any:
    from transformers import AutoTokenizer

    holder = source.holder_of("tokenizer_config.json")
    with loading(holder.name):
        tokenizer = AutoTokenizer.from_pretrained(holder.name, revision=holder.revision)
    require_vocabulary(tokenizer)
    return tokenizer


def require_vocabulary(tokenizer: Any) -> None:
    """Where the vocabulary's files are missing, transformers makes up a tokenizer that knows no word."""
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        with loading(tokenizer.name_or_path):
            raise FileNotFoundError("its tokenizer's files are missing")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read a model into advice."""
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
    from safetensors import SafetensorError

    # A broken connection raises the HTTP library's own error, and hub releases differ in that library.
    unreachable: Any = next(kind for kind in HfHubHTTPError.__mro__ if kind.__module__.startswith("httpx"))
    try:
        yield
    except (
        OSError,
        ValueError,
        EntryNotFoundError,
        SafetensorError,
        pickle.UnpicklingError,
        unreachable,
    ) as error:
        advice, can_fetch = _advice(name, error, unreachable)
        failure = Unavailable(message := f"Cannot load the model {name}: {advice}")
        failure.summary = message.partition(f"\n{_ELSEWHERE}")[0]
        failure.command = _download(name) if can_fetch else None
        raise failure from error
    except RuntimeError as error:
        # torch says so when timm or open_clip gives it a checkpoint.
        if "in loading state_dict" not in (said := " ".join(str(error).split())):
            raise
        raise Incomplete(f"{name} does not hold the weights of its config. {said[:400]}") from error


def _download(name: str, *more: str) -> str:
    repository, _, revision = name.partition("@")
    return shlex.join(["hf", "download", repository, *more, *(["--revision", revision] if revision else [])])


def _advice(name: str, error: BaseException, unreachable: type[BaseException]) -> tuple[str, bool]:
    """And whether downloading it could help."""
    from huggingface_hub import constants, errors

    cause, repository = str(error).strip().partition("\n")[0].rstrip("."), name.partition("@")[0]
    if os.path.exists(name):
        return (
            f"{cause}.\nCheck that its files are all there, and whole. In a Git clone, run `git lfs pull`.",
            False,
        )
    # transformers wraps the hub's errors in a plain OSError.
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)

    def met(*kinds: type[BaseException]) -> bool:
        return any(isinstance(each, kinds) for each in chain)

    sign_in = "sign in with `hf auth login`, or set HF_TOKEN. For `raycap submit`, add `--secret HF_TOKEN`"
    if met(errors.GatedRepoError):
        return f"it is gated.\nAsk for access at {constants.ENDPOINT}/{repository}. Then {sign_in}.", True
    if met(errors.RevisionNotFoundError):
        return "the hub has no such revision of it.\nCheck what follows the @.", False
    statuses = {each.response.status_code for each in chain if isinstance(each, errors.HfHubHTTPError)}
    if HTTPStatus.FORBIDDEN in statuses:
        return (
            "the hub does not let this token read it (status 403).\nA fine-grained token needs read access "
            "to this repository, or to the gated repositories that you can access. Change that at "
            f"{constants.ENDPOINT}/settings/tokens."
        ), True
    if met(errors.RepositoryNotFoundError):
        return (
            f"it is neither on the hub nor a folder. {_looked_at(name)}\n"
            f"Check the name. If the model is private, {sign_in}."
        ), False
    if HTTPStatus.UNAUTHORIZED in statuses:
        return f"the hub does not know this token (status 401).\nMake a new one. Then {sign_in}.", True
    if busy := [each for each in statuses if each == HTTPStatus.TOO_MANY_REQUESTS or each >= 500]:
        return f"the hub is busy or down (status {busy[0]}).\nTry again later.", True
    if constants.HF_HUB_OFFLINE:
        why = "HF_HUB_OFFLINE is set"
    elif met(errors.LocalEntryNotFoundError, unreachable) and not met(errors.HfHubHTTPError):
        why = "the hub cannot be reached"
    else:
        return f"{cause}.\nCheck the name, or name a folder that holds the model.", False
    return (
        f"{why}, and it is neither a folder nor whole in the cache. {_looked_at(name)}\n"
        f"{_ELSEWHERE}, run `{_download(name, '--local-dir', 'FOLDER')}`, and name that folder."
    ), True
