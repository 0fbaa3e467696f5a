"""Says what determines each result. Its fingerprint, and so its folder, follows from that."""

import os
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.study_text import text_of
from raycap.corpus.layouts.walking import list_files
from raycap.corpus.stamps import stamped
from raycap.corpus.tables.labels import Task
from raycap.errors import InputError
from raycap.files import info_of, locate
from raycap.pieces import Each
from raycap.plugins.loading import code_of, load
from raycap.pretrained import Source, resolve
from raycap.progress import Progress
from raycap.steps.core.contract import Node, Step
from raycap.steps.core.own_patient import kept_patients, met_again, pool_patients
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.image_digests import ImageDigests
from raycap.store.results import fingerprint

Identity = dict[str, Any]


@dataclass
class Fingerprints:
    """Remembers what it has resolved and digested, so one object serves all the trials of a sweep."""

    corpus: Corpus
    digests: Digests
    progress: Progress | None = None
    undigested: dict[str, Folder] = field(default_factory=dict)
    """For each split that has not been read, where the workers leave the digests of its images."""
    _stands_in: bool = False
    _sources: dict[str, Source] = field(default_factory=dict)
    _known: dict[tuple[str, ...], str] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"progress": None}

    def source(self, name: str) -> Source:
        if name not in self._sources:
            self._sources[name] = resolve(name)
        return self._sources[name]

    def of_fit(self, node: Node) -> Identity:
        identity, step = self._common(node), node.step
        identity["splits"] = {
            split: {
                "rows": self._input_rows(node, split, step.fit_ignores()),
                "labels": step.learns and self._labels(split, step.learns),
                **self._text(node, split),
            }
            for split in step.fit_splits()
        }
        if (more := step.also_reads(self.corpus)) is not None:
            identity["corpus"] = fingerprint(more)
        if pool := pool_patients(step, self.corpus):
            identity["patients"] = fingerprint(pool)
        return identity

    def of_rows(self, node: Node, split: str, shard_size: int, is_pinned: bool = False) -> Identity:
        # A fit's fingerprint covers the step's settings already.
        identity: Identity = (
            {"kind": node.step.kind, "fit": node.fitted.name} if node.fitted else self._common(node)
        )
        identity["rows"] = self._input_rows(node, split)
        if not identity["rows"]:
            identity |= {"images": self.images(split), "shard_size": shard_size}
        if task := node.step.labels_read(node):
            identity["labels"] = self._labels(split, task)
        if node.step.yields == "metrics":
            identity["manual"] = fingerprint(self.corpus.splits[split].manual)
        if (more := node.step.rows_also_read(node, self.corpus, split)) is not None:
            identity["corpus"] = fingerprint(more)
        identity |= self._text(node, split)
        if node.step.avoids_own_patient and (own := self.corpus.splits[split]).patients:
            pool = kept_patients(node.fit) if is_pinned else pool_patients(node.step, self.corpus)
            identity |= {"patients": fingerprint(met)} if (met := met_again(pool, own)) else {}
        return identity

    def _common(self, node: Node) -> Identity:
        files = [self.of_file(name) for name in node.step.file_names()]
        outside = {"files": files, "code": self.of_code(node.step)}
        return {name: each for name, each in outside.items() if each} | {
            "kind": node.step.kind,
            "version": node.step.version,
            "settings": node.step.identity(),
            "models": {name: self.of_model(source) for name, source in node.models.items()},
            "fits": {
                name: [parent.fitted and parent.fitted.name for parent in group]
                for name, group in node.inputs.items()
                if any(parent.fitted for parent in group)
            },
        }

    @staticmethod
    def _input_rows(node: Node, split: str, ignored: Container[str] = ()) -> dict[str, list[str]]:
        return {
            name: [parent.rows[split].name for parent in group]
            for name, group in node.inputs.items()
            if group[0].step.applies and name not in ignored
        }

    @staticmethod
    def of_code(step: Step) -> dict[str, str]:
        """Each piece of the user's code is imported too, so that a wrong name is told before any work."""
        named = step.own_code() | step.training_code()
        for reference in named.values():
            load(reference)
        return {name: fingerprint([each, code_of(each).digest]) for name, each in named.items()}

    def of_model(self, source: Source) -> str:
        if source.base:
            return "+".join(map(self.of_model, source.parts))
        if source.revision is not None:
            return f"{source.name}@{source.revision}"
        if ("model", source.name) not in self._known:
            fs, root = locate(source.name)
            files = {file.path[len(root) :]: file for file in list_files(fs, root)}
            self._known["model", source.name] = self.digests.of(fs, files)
        return self._known["model", source.name]

    def of_file(self, name: str) -> str:
        fs, path = locate(name)
        if (info := info_of(fs, path)) is None:
            raise InputError(f"{name} does not exist.")
        if info["type"] == "directory" or (info.get("islink") and os.path.isdir(path)):
            return self.digests.of(fs, {file.path[len(path) :]: file for file in list_files(fs, path)})
        return self.digests.of(fs, {"": stamped(fs, path, info)})

    def images(self, split: str) -> str:
        """The token that stands for a split's IDs and their files' content."""
        if ("images", split) not in self._known:
            self._known["images", split] = token = self._image_digests.token(self.corpus.splits[split])
            if notes := self._image_digests.notes_for(token):
                self.undigested[split] = notes
        return self._known["images", split]

    def settle(self, split: str, each: Each) -> None:
        """Call it once every image of the split has been decoded."""
        if not self._stands_in and self.undigested.pop(split, None) is not None:
            self._image_digests.settle(self.corpus.splits[split], self.images(split), each)

    def earlier_images(self, split: str) -> Iterator[tuple[str, np.ndarray]]:
        return self._image_digests.earlier(self.images(split))

    def copies(self, split: str, other: str) -> list[str]:
        """The IDs whose files the other split has too. Of a split that no step reads, nothing is known."""
        tokens = (self._known.get(("images", name)) for name in (split, other))
        own, theirs = (self._image_digests.manifest(token) if token else None for token in tokens)
        return list(self.corpus.splits[split].file_table.ids.at(own.copies(theirs))) if own and theirs else []

    def standing_for(self, corpus: Corpus, tokens: Mapping[str, str]) -> "Fingerprints":
        """The same models and files, with these tokens for the splits' images."""
        known = self._known | {("images", split): token for split, token in tokens.items()}
        return replace(self, corpus=corpus, _known=known, _stands_in=True)

    @property
    def _image_digests(self) -> ImageDigests:
        return ImageDigests(self.digests, self.corpus.fs, self.progress)

    def _text(self, node: Node, split: str) -> Identity:
        """What fills the placeholders of its prompt."""
        fields = node.step.text_fields(node)
        for name in fields:
            if ("text", split, name) not in self._known:
                self._known["text", split, name] = fingerprint(text_of(self.corpus, split, [name]))
        return {"text": [self._known["text", split, name] for name in fields]} if fields else {}

    def _labels(self, split: str, task: Task) -> str:
        if (task, split) not in self._known:
            self._known[task, split] = fingerprint(self.corpus.labels(split, task))
        return self._known[task, split]
