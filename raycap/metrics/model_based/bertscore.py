"""BERTScore with IDF weights and no rescaling (Zhang et al., ICLR 2020)."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from raycap.errors import InputError
from raycap.metrics.model_based.batches import by_length, longest_input, padded
from raycap.metrics.model_based.unpadded_encoder import can_pack, packed_states
from raycap.metrics.rouge import preprocess
from raycap.metrics.scorer import Scorer
from raycap.models.configs import transformers_config
from raycap.models.devices import Device
from raycap.models.loading import POOLER, whole_model
from raycap.pretrained import Source, load_tokenizer

CACHE_BYTES = 2**28
_PAIRS_AT_ONCE = 1024


class _Encoded(NamedTuple):
    vectors: Tensor
    """A unit vector for each token."""
    weights: Tensor
    """They sum to 1, or to 0 where no token counts."""
    is_empty: bool


class BertScore(Scorer):
    """Its figures are F, precision and recall."""

    def __init__(self, source: Source, layer: int | None, device: Device, cache_bytes: int = CACHE_BYTES):
        config = transformers_config(source)
        self.tokenizer = load_tokenizer(source)
        if config.is_encoder_decoder or not hasattr(config, "num_hidden_layers"):
            raise InputError(f"BERTScore needs a text encoder such as BERT, and {source.name} is not one.")
        if layer is not None and layer > config.num_hidden_layers:
            raise InputError(f"{source.name} has {config.num_hidden_layers} layers, and no layer {layer}.")
        # Later layers are never built, and their weights never read.
        config.num_hidden_layers = layer or config.num_hidden_layers
        self.model = device.serve(whole_model(AutoModel, source, POOLER, config=config, dtype=torch.float32))
        self.device, self.longest = device, longest_input(self.tokenizer, config)
        self.vocabulary = max(len(self.tokenizer), config.vocab_size)
        self.cache: OrderedDict[str, _Encoded] = OrderedDict()
        self.cache_bytes, self.cached_bytes = cache_bytes, 0
        self.weigh_by(())

    def weigh_by(self, references: Sequence[str]) -> None:
        """idf = ln((N + 1) / (df + 1)). With no references, all tokens but the special ones weigh alike."""
        counts: Counter[int] = Counter()
        for start in range(0, len(references), _PAIRS_AT_ONCE):
            for tokens in self._tokens(_cleaned(references[start : start + _PAIRS_AT_ONCE])):
                counts.update(set(tokens))
        frequency = np.zeros(self.vocabulary)
        frequency[list(counts)] = list(counts.values())
        idf = np.log((len(references) + 1) / (frequency + 1)) if references else np.ones(self.vocabulary)
        idf[self._tokens([""])[0]] = 0
        self.idf = self.device.put(idf.astype(np.float32))
        self.cache.clear()
        self.cached_bytes = 0

    @torch.no_grad()
    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        scores = np.empty((3, len(captions)))
        for start in range(0, len(captions), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            own, true = self._encoded(captions[part], references[part])
            lengths = [max(len(a.weights), len(b.weights)) for a, b in zip(own, true, strict=True)]
            for rows in by_length(lengths, self.device):
                scores[:, np.add(rows, start)] = _match(
                    [own[row] for row in rows], [true[row] for row in rows]
                )
        return scores

    @torch.no_grad()
    def table(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        """Each caption meets the tokens of all references in one product, with no padding."""
        own, true = self._encoded(captions, references)
        vectors = torch.cat([each.vectors for each in true])
        weights = torch.cat([each.weights for each in true])
        owner = self.device.put(np.repeat(np.arange(len(true)), [len(each.weights) for each in true]))
        precision, recall = vectors.new_zeros(2, len(own), len(true))
        for row, caption in enumerate(own):
            cosines = caption.vectors @ vectors.T
            best = cosines.new_full((len(cosines), len(true)), -1)
            best.scatter_reduce_(1, owner.expand_as(cosines), cosines, "amax")
            precision[row] = caption.weights @ best
            recall[row].index_add_(0, owner, cosines.amax(0) * weights)
        empty = np.logical_or.outer([each.is_empty for each in own], [each.is_empty for each in true])
        return _figures(precision, recall, empty)

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        options: dict[str, Any] = {"return_attention_mask": False, "return_token_type_ids": False}
        return list(self.tokenizer(texts, truncation=True, max_length=self.longest, **options)["input_ids"])

    def _encoded(
        self, captions: Sequence[str], references: Sequence[str]
    ) -> tuple[list[_Encoded], list[_Encoded]]:
        """Each distinct text is encoded once. References are kept, because they come back."""
        own, true = _cleaned(captions), _cleaned(references)
        texts = dict.fromkeys([*true, *own])
        known = {text: self.cache[text] for text in texts if text in self.cache}
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, self._encode(new), strict=True))
        for text in true:
            if text not in self.cache:
                self.cache[text] = known[text]
                self.cached_bytes += known[text].vectors.nbytes
            self.cache.move_to_end(text)
        while self.cached_bytes > self.cache_bytes:
            self.cached_bytes -= self.cache.popitem(last=False)[1].vectors.nbytes
        return [known[text] for text in own], [known[text] for text in true]

    def _encode(self, texts: list[str]) -> list[_Encoded]:
        tokens, special, encoded = self._tokens(texts), self.tokenizer.num_special_tokens_to_add(), {}
        for rows in by_length([len(each) for each in tokens], self.device):
            batch = [tokens[row] or [0] for row in rows]
            sizes = [len(each) for each in batch]
            vectors = functional.normalize(self._states(batch).float(), dim=-1).split(sizes)
            weights = self.idf[self.device.put(np.concatenate(batch))].split(sizes)
            for row, own, weight in zip(rows, vectors, weights, strict=True):
                shares = functional.normalize(weight, p=1, dim=0)
                # A view would keep its whole batch alive in the cache.
                encoded[row] = _Encoded(own.clone(), shares, len(tokens[row]) <= special)
        return [encoded[row] for row in range(len(texts))]

    def _states(self, texts: list[list[int]]) -> Tensor:
        """(tokens of all texts, width)."""
        if can_pack(self.model):
            return packed_states(self.model, texts)
        inputs = [{"input_ids": each} for each in texts]
        arguments = padded(inputs, self.tokenizer.pad_token_id or 0, self.device)
        return self.model(**arguments).last_hidden_state[arguments["attention_mask"].bool()]


def _cleaned(texts: Iterable[str]) -> list[str]:
    return [preprocess(text).strip() for text in texts]


def _match(captions: Sequence[_Encoded], references: Sequence[_Encoded]) -> np.ndarray:
    def stacked(texts: Sequence[_Encoded]) -> tuple[Tensor, Tensor, Tensor]:
        vectors = pad_sequence([each.vectors for each in texts], batch_first=True)
        weights = pad_sequence([each.weights for each in texts], batch_first=True, padding_value=-1)
        return vectors, weights.clamp(min=0), weights < 0

    own, own_weights, own_padding = stacked(captions)
    true, true_weights, true_padding = stacked(references)
    cosines = (own @ true.mT).masked_fill_(own_padding[:, :, None] | true_padding[:, None], -1)
    empty = np.array([a.is_empty or b.is_empty for a, b in zip(captions, references, strict=True)])
    return _figures((cosines.amax(2) * own_weights).sum(1), (cosines.amax(1) * true_weights).sum(1), empty)


def _figures(precision: Tensor, recall: Tensor, empty: np.ndarray) -> np.ndarray:
    total = precision + recall
    harmonic = torch.where(total == 0, 0, 2 * precision * recall / total)
    return np.where(empty, 0, torch.stack([harmonic, precision, recall]).cpu().numpy().astype(float))
