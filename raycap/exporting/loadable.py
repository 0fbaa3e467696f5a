"""The part of an export that raycap reads: a run's record and results, cut down to what predicting needs.

These steps need something of each training image: retrieval its caption, ID, embedding and patient's digest;
`knn` the same with concepts for the caption; `kernel_ridge` its embedding; `consensus` by BERTScore its
caption; and `synthesize` its pixels, if it shows neighbours. `blind_caption` may hold one training caption.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import raycap
from raycap.api.unrolled import Unrolled
from raycap.errors import InputError
from raycap.job.graph import Graph, build_graph
from raycap.job.own_code import keep_source, outlines_of
from raycap.job.run_record import BY_PATIENT, EXPORTED, FAMILIAR, PLACEHOLDERS, RUN, UNKNOWN_LABELS
from raycap.job.spec.schema import validate
from raycap.pretrained import Source
from raycap.steps.captions.caption import Caption
from raycap.steps.captions.train_captioner import taught
from raycap.steps.core.contract import Node
from raycap.steps.core.training_data import OF_IMAGES, TEXTS
from raycap.steps.scoring.blind_caption import BlindCaption
from raycap.store.checksums import Damaged
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import Shard

# A vocabulary is of no image, and a tokenizer is one too.
_VOCABULARIES = ("words.json", "statistics.safetensors")
_JOB_FIELDS = ("format", "shard_size", "max_rejects", "columns")
_RECORD_KEYS = {"study_depth", FAMILIAR, BY_PATIENT, UNKNOWN_LABELS}
_LEFT_OUT = ("parts.json", "history.json")


class Loadable:
    def __init__(self, record: Mapping[str, Any], graph: Graph, unrolled: Unrolled, folder: Path) -> None:
        self.record, self.graph, self.unrolled, self.folder = record, graph, unrolled, folder
        self.steps, self.store = dict(unrolled.steps), folder / EXPORTED
        self.nodes = {name: node for node, name in unrolled.names.items()}
        self.inside: dict[str, str] = {}
        """The steps that take a model from the export's own folder of their name, each with its field."""
        self.merged: dict[str, Node] = {}
        """The captioners that have become base models."""
        self.needs: list[str] = []

    def use(self, node: Node, kind: str) -> None:
        """Have the job read this exported model in place of the one that it was trained from."""
        name = self.unrolled.names[node]
        if kind == "timm" and "backbone" in node.models:
            self.inside[name] = "backbone"
        elif kind == "rewriter":
            self.inside[name] = "model"
        elif kind == "merged":
            users = [each for each in self.unrolled.names if node in each.inputs.get("model", ())]
            if all(isinstance(each.step, Caption) or each.step.yields == "captioner" for each in users):
                self._as_base_model(node, [each for each in users if isinstance(each.step, Caption)])

    def _as_base_model(self, node: Node, users: list[Node]) -> None:
        names, (prompt, quoting) = self.unrolled.names, taught(node)
        name, base = names[node], node.input("features").input("model")
        own = self.steps[names[base]] if base.step.yields == "vlm" else {"use": "instructblip"}
        self.steps[name], self.inside[name] = own | {"model": f"./{name}"}, "model"
        self.merged[name] = self.nodes.pop(name)
        towers = {
            tokens: self.unrolled.free_name(f"{name}-tokens")
            for tokens in {each.input("features") for each in users}
        }
        for tokens, tower in towers.items():
            self.steps[tower] = self.steps[names[tokens]] | {"model": name}
        for user in users:
            step = self.steps[names[user]]
            self.steps[names[user]] = step | {
                "features": towers[user.input("features")],
                "prompt": step.get("prompt") or prompt,
                "quoting": quoting.model_dump() if step.get("quoting") is None else step["quoting"],
            }

    def write(self, with_training_data: bool) -> dict[str, list[str]]:
        """Returns what it `carries` of the corpus, and what it `needs` from elsewhere."""
        submit = {task: self.unrolled.names[node] for task, node in self.graph.submitted.items()}
        if not submit:
            return {"carries": [], "needs": []}
        kept = {field: value for field, value in self.record["job"].items() if field in _JOB_FIELDS}
        document = kept | {"steps": self._read_by(list(submit.values())), "submit": submit}
        graph = build_graph(job := validate(document), scored=False, checked=False)
        fitted = [node for name in graph.nodes if (node := self.nodes.get(name)) and node.fitted]
        private = [each for node in fitted for each in _of_images(node)]
        if private and not with_training_data:
            raise InputError(
                f"The export would hold part of the corpus: {', '.join(private)}. To write it all the same, "
                "add --with-training-data, and share it only as you would the corpus. For the trained "
                "models alone, add --models-only."
            )
        words = [
            f"the words of the training captions (`{node.name}`)"
            for node in fitted
            if any(map(node.fit.exists, _VOCABULARIES))
        ]
        steps = {name: self._pinned(node) for name, node in graph.nodes.items()}
        record = {"raycap": raycap.__version__, "exported": True, "job": document, "steps": steps}
        record |= {"names": self.record.get("names", {}), "own_steps": outlines_of(job), PLACEHOLDERS: True}
        record |= {key: self.record[key] for key in self.record.keys() & _RECORD_KEYS}
        (top := Folder(self.folder)).write_record(RUN, record)
        keep_source(top)
        return {"carries": private + words, "needs": list(dict.fromkeys(self.needs))}

    def _read_by(self, wanted: list[str]) -> dict[str, Any]:
        found: set[str] = set()
        while wanted:
            if (name := wanted.pop()) not in found:
                found.add(name)
                for _, _, link in validate({"steps": {name: self.steps[name]}}).steps[name].links():
                    wanted += [link] if isinstance(link, str) else link
        return {name: step for name, step in self.steps.items() if name in found}

    def _pinned(self, node: Node) -> dict[str, Any]:
        """Its entry in run.json. `contents` is empty, since nothing outside the export is named by a path."""
        name, was = node.name, self.nodes.get(node.name)
        models = {field: self._model(was, field) for field in was.models} if was else {}
        pinned: dict[str, Any] = {"fit": None, "rows": {}, "models": models, "contents": {}}
        if name in self.inside:
            models[self.inside[name]] = Source(f"./{name}").as_record()
        if was is None:
            if name in self.merged:
                # Later steps' fingerprints know the model by this name, so no other model may have it.
                (fit := Result(self.store / f"merged-{self.merged[name].fit.name}")).commit({}, {}, 0)
                pinned["fit"] = fit.name
            return pinned
        if code := self.record["steps"][was.name].get("code"):
            pinned["code"] = code
            self.needs += [f"your code {reference}" for reference in code]
        self.needs += [f"the file {file}" for file in was.step.file_names() if was.step.still_reads(file)]
        self.needs += [f"the endpoint of `{name}`"] * was.step.calls_endpoint()
        return pinned | {"fit": was.fitted and self._copied(was)}

    def _model(self, node: Node, field: str) -> dict[str, Any]:
        source, name = node.models[field], self.unrolled.names[node]
        if self.inside.get(name) == field or not node.step.still_reads(field):
            return source.as_record()
        base = source.base and self._taken(source.base, f"{name}.{field}.base")
        return replace(self._taken(source, f"{name}.{field}"), base=base).as_record()

    def _taken(self, source: Source, label: str) -> Source:
        """A folder is copied into the export, and a hub's model is left there."""
        if source.revision is not None:
            self.needs.append(f"the model {source.with_revision}")
            return source
        inner = f"{EXPORTED}/models/{label}/{Path(source.name).name}"
        (self.folder / inner).parent.mkdir(parents=True)
        (shutil.copyfile if source.is_file else shutil.copytree)(source.name, self.folder / inner)
        return Source(f"./{inner}")

    def _copied(self, node: Node) -> str:
        fit, copy = node.fit, Result(self.store / node.fit.name)
        if copy.is_stored:
            return fit.name
        if damaged := fit.damaged():
            raise Damaged(fit.address, damaged[0])
        for file in fit.own_files():
            if not file.startswith(("curves/", "result.json", "checkpoint", *_LEFT_OUT)):
                (target := Path(copy.path, file)).parent.mkdir(parents=True, exist_ok=True)
                with Folder.local_file(fit, file) as path:
                    shutil.copyfile(path, target)
        for result, number in fit.facts.get("shards", ()):
            Shard(Folder(self.store / result), number, False).write(
                Shard(fit.parent / result, number, False).read()
            )
        copy.commit({}, dict(fit.facts), 0)
        return fit.name


def _of_images(node: Node) -> list[str]:
    held = [what for file, what in OF_IMAGES.items() if file not in _LEFT_OUT and node.fit.exists(file)]
    if node.fit.exists(TEXTS) and json.loads(node.fit.read(TEXTS))["references"]:
        held.append("captions")
    if isinstance(node.step, BlindCaption) and node.step.form == "sentence":
        held.append("captions")
    if node.fit.facts.get("shards"):
        held += ["pixels" if node.step.yields == "captions" else "embeddings", "IDs"]
    return [f"{what} of training images (`{node.name}`)" for what in dict.fromkeys(held)]
