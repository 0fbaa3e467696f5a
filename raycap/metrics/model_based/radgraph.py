"""RadGraph-XL (Delbrouck et al., 2024), a DyGIE++ model that finds a report's entities and their relations.

It reads the published archive itself, because the package `radgraph` cannot run on transformers 5.
"""

import json
import math
import re
import tarfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from nltk.tokenize import wordpunct_tokenize
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from raycap.errors import InputError
from raycap.matching.weights import fill, read_weights, under
from raycap.metrics.model_based.batches import padded
from raycap.models.devices import Device
from raycap.pretrained import Source, file_of, load_tokenizer, loading, resolve

ARCHIVE = "radgraph-xl.tar.gz"
_ENTITIES, _RELATIONS = "radgraph-xl__ner_labels", "radgraph-xl__relation_labels"
_ENCODER = "_embedder.token_embedder_bert._matched_embedder.transformer_model."
_ESCAPED_SPACES = re.compile(r"\\[nf]|\\u2122")
_STUCK_TOGETHER = re.compile(r"(?<=[)%])(?=\.)|(?<=\.)(?=')|(?<=%)(?=[,)])")


def words_of(text: str) -> list[str]:
    """As the model's training reports were split."""
    plain = _ESCAPED_SPACES.sub(" ", text).replace('\\"', "``")
    return _STUCK_TOGETHER.sub(" ", " ".join(wordpunct_tokenize(plain))).split()


def load_radgraph(source: Source, device: Device) -> "RadGraph":
    """From the hub's archive, or from a folder that it was unpacked into."""
    with loading(source.name), TemporaryDirectory() as scratch:
        try:
            if not source.is_folder:
                with tarfile.open(file_of(source, ARCHIVE)) as archive:
                    archive.extractall(scratch, filter="data")
            return device.serve(RadGraph(Path(source.name if source.is_folder else scratch), device))
        except (KeyError, FileNotFoundError, tarfile.TarError) as error:
            raise InputError(
                f"{source.name} is not RadGraph-XL ({error!r}). Name the folder that {ARCHIVE} unpacks into."
            ) from error


class RadGraph(nn.Module):
    def __init__(self, folder: Path, device: Device) -> None:
        super().__init__()
        settings = json.loads((folder / "config.json").read_text())["model"]
        embedder, weights = (
            settings["embedder"]["token_embedders"]["bert"],
            read_weights(folder / "weights.th"),
        )
        base = resolve(embedder["model_name"])
        self.encoder = AutoModel.from_config(AutoConfig.from_pretrained(base.name, revision=base.revision))
        fill(self.encoder, under(_ENCODER, weights), folder)
        self.tokenizer, self.device = load_tokenizer(base), device
        self.pieces_at_once = embedder["max_length"] - 2
        self.spans_per_word = settings["modules"]["relation"]["spans_per_word"]
        # Its first label is the empty one, of a span that is no entity.
        self.labels = (folder / "vocabulary" / f"{_ENTITIES}.txt").read_text().splitlines()[1:]
        self.widths = nn.Embedding.from_pretrained(
            weights["_endpoint_span_extractor._span_width_embedding.weight"]
        )
        entity, mention = (
            f"_ner._ner_scorers.{_ENTITIES}.",
            f"_relation._mention_pruners.{_RELATIONS}._scorer.",
        )
        self.entity = _perceptron(weights, f"{entity}0._module.", f"{entity}1._module.")
        self.mention = _perceptron(weights, f"{mention}0._module.", f"{mention}1._module.")
        self.relation = _perceptron(
            weights, *(f"_relation._relation_{part}.{_RELATIONS}." for part in ("feedforwards", "scorers"))
        )

    def forward(self, texts: Sequence[str]) -> list[frozenset[Hashable]]:
        """For each text, its entities: their words, their label, and whether a relation starts at them."""
        return [self._entities(words) if words else frozenset() for words in map(words_of, texts)]

    @torch.no_grad()
    def _entities(self, words: list[str]) -> frozenset[Hashable]:
        states, count = self._states(words), len(words)
        fits = torch.arange(count)[:, None] + torch.arange(self.widths.num_embeddings) < count
        starts, widths = fits.nonzero().to(states.device).T
        spans = torch.cat([states[starts], states[starts + widths], self.widths(widths)], 1)
        # "No entity" and "no relation" each have the fixed score 0.
        scores, labels = self.entity(spans).max(1)
        worths = self.mention(spans)[:, 0]
        candidates = worths.topk(min(len(spans), math.ceil(count * self.spans_per_word))).indices
        linkable = candidates[scores[candidates] > 0]

        def has_relation(span: int) -> bool:
            if span not in linkable:
                return False
            own, others = spans[span].expand(len(linkable), -1), spans[linkable]
            best = self.relation(torch.cat([own, others, own * others], 1)).amax(1)
            return bool((best + worths[span] + worths[linkable] > 0).any())

        first, last = starts.tolist(), (starts + widths).tolist()
        return frozenset(
            (" ".join(words[first[span] : last[span] + 1]), self.labels[labels[span]], has_relation(span))
            for span in (scores > 0).nonzero()[:, 0].tolist()
        )

    def _states(self, words: list[str]) -> Tensor:
        """Each word's is the mean of its pieces'. A long text is encoded in parts."""
        plain = [word[1:] if word in ("/.", "/?") else word for word in words]
        pieces = self.tokenizer(plain, add_special_tokens=False)["input_ids"]
        flat, size = [piece for each in pieces for piece in each], self.pieces_at_once
        opening, closing = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        parts = [
            [opening, *flat[start : start + size], closing] for start in range(0, max(1, len(flat)), size)
        ]
        encoded = self.encoder(**padded([{"input_ids": part} for part in parts], 0, self.device))
        inner = encoded.last_hidden_state[:, 1:-1].flatten(0, 1)[: len(flat)]
        return torch.stack([each.sum(0) / max(1, len(each)) for each in inner.split([*map(len, pieces)])])


def _perceptron(weights: Mapping[str, Tensor], hidden: str, last: str) -> nn.Sequential:
    """The layers under the first prefix, each with a ReLU, and then the one under the second."""

    def linear(prefix: str) -> nn.Linear:
        outputs, inputs = weights[f"{prefix}weight"].shape
        layer = nn.Linear(inputs, outputs)
        layer.load_state_dict(under(prefix, weights))
        return layer

    depth = len(under(f"{hidden}_linear_layers.", weights)) // 2
    layers = (each for at in range(depth) for each in (linear(f"{hidden}_linear_layers.{at}."), nn.ReLU()))
    return nn.Sequential(*layers, linear(last))
