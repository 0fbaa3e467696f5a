"""Tiny checkpoints in the published layouts, and plain computations of their scores."""

import argparse
import json
import math

import sentencepiece
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer
from torch.nn import functional

from raycap.metrics.rouge import preprocess
from tests.matching.checkpoints import shaken

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


def _byte_pairs(kind, texts, special, **options):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, 2000, special_tokens=special, show_progress=False)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    return kind(trained.get_vocab(), merges, **options)


def deberta(folder, texts, **limit):
    """Like the official one, it has an MNLI head, and by default a tokenizer with no length limit."""
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    tokenizer = _byte_pairs(hf.DebertaTokenizer, texts, special, **limit)
    config = hf.DebertaConfig(
        **SHAPE,
        vocab_size=len(tokenizer),
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_biased_input=False,
        id2label={0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"},
        initializer_range=0.3,
    )
    shaken(hf.DebertaForSequenceClassification(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def encoder(kind, folder, texts):
    if kind == "deberta":
        return deberta(folder, texts, model_max_length=512)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer = _byte_pairs(hf.RobertaTokenizer, texts, special, model_max_length=512)
    shape = SHAPE | {"vocab_size": len(tokenizer), "max_position_embeddings": 514, "initializer_range": 0.3}
    shaken(hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **shape))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _bert_weights(prefix, vocabulary, positions, types, inner, width):
    """Random weights under BERT's names, for two layers."""
    shapes = {
        f"embeddings.{name}_embeddings.weight": (rows, inner)
        for name, rows in (("word", vocabulary), ("position", positions), ("token_type", types))
    }
    parts = {"embeddings.LayerNorm": (inner,), "pooler.dense": (width, width)}
    for layer in (f"encoder.layer.{number}" for number in range(2)):
        parts |= {f"{layer}.attention.self.{name}": (width, width) for name in ("query", "key", "value")}
        parts |= {f"{layer}.attention.output.dense": (width, width), f"{layer}.output.dense": (width, 24)}
        parts |= {f"{layer}.{name}.LayerNorm": (width,) for name in ("attention.output", "output")}
        parts[f"{layer}.intermediate.dense"] = (24, width)
    weights = {f"{prefix}.{name}": torch.randn(shape) for name, shape in shapes.items()}
    for name, shape in parts.items():
        weights |= _part(f"{prefix}.{name}", *shape)
    return weights | {f"{prefix}.embeddings.position_ids": torch.arange(positions)[None]}


def _part(name, *shape):
    weight = torch.randn(shape) / math.sqrt(shape[1]) if shape[1:] else 1 + torch.randn(shape) / 10
    return {f"{name}.weight": weight, f"{name}.bias": torch.randn(shape[0]) / 10}


def _pooled(weights, prefix, tokens, types, first_position, heads, epsilon):
    """BERT, for one input, straight from the checkpoint's names."""

    def linear(name, states):
        return states @ weights[f"{prefix}.{name}.weight"].T + weights[f"{prefix}.{name}.bias"]

    def norm(name, states):
        scale, shift = (weights[f"{prefix}.{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(states, scale.shape, scale, shift, epsilon)

    rows = {"word": tokens, "position": torch.arange(len(tokens)) + first_position, "token_type": types}
    states = sum(weights[f"{prefix}.embeddings.{name}_embeddings.weight"][at] for name, at in rows.items())
    states = norm("embeddings", states)
    if f"{prefix}.encoder.embedding_projection.weight" in weights:
        states = linear("encoder.embedding_projection", states)
    for layer in (f"encoder.layer.{number}" for number in range(2)):
        query, key, value = (
            linear(f"{layer}.attention.self.{name}", states).unflatten(1, (heads, -1)).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        mixed = ((query @ key.mT / math.sqrt(key.shape[2])).softmax(2) @ value).transpose(0, 1).flatten(1)
        states = norm(f"{layer}.attention.output", states + linear(f"{layer}.attention.output.dense", mixed))
        wide = functional.gelu(linear(f"{layer}.intermediate.dense", states))
        states = norm(f"{layer}.output", states + linear(f"{layer}.output.dense", wide))
    return linear("pooler.dense", states[0]).tanh()


def bleurt(folder, texts):
    """Returns the score of one caption and reference."""
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(preprocess, texts),
        model_prefix=str(folder / "spm"),
        vocab_size=120,
        hard_vocab_limit=False,
        user_defined_symbols=["[CLS]", "[SEP]"],
        minloglevel=2,
        num_threads=1,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spm.model"))
    weights = _bert_weights("bleurt", len(pieces), 512, 2, 8, 16)
    weights |= _part("bleurt.encoder.embedding_projection", 16, 8) | _part("classifier", 1, 16)
    torch.save(weights, folder / "pytorch_model.bin")
    config = SHAPE | {"model_type": "bleurt", "num_hidden_layers": 2, "intermediate_size": 24}
    config |= {"embedding_size": 8, "vocab_size": len(pieces), "hidden_act": "gelu", "layer_norm_eps": 1e-12}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 512}))

    def score(caption, reference):
        first, second = (pieces.encode(preprocess(text)) for text in (reference, caption))
        while len(first) + len(second) > 509:
            (first if len(first) > len(second) else second).pop()
        tokens = [pieces["[CLS]"], *first, pieces["[SEP]"], *second, pieces["[SEP]"]]
        types = [0] * (len(first) + 2) + [1] * (len(second) + 1)
        pooled = _pooled(weights, "bleurt", tokens, types, 0, 2, 1e-12)
        return float(weights["classifier.weight"][0] @ pooled + weights["classifier.bias"])

    return score


def alignscore(folder, texts):
    """Returns the support of one chunk for one claim. The folder holds the tokenizer too."""
    tokenizer = _byte_pairs(hf.RobertaTokenizer, texts, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    tokenizer.save_pretrained(folder)
    hf.RobertaConfig().save_pretrained(folder)
    weights = _bert_weights("base_model", len(tokenizer), 514, 1, 128, 128)
    weights |= _part("tri_layer", 3, 128) | _part("bin_layer", 2, 128) | _part("mlm_head.dense", 128, 128)
    settings = argparse.Namespace(model="roberta-base")
    torch.save({"state_dict": weights, "hyper_parameters": settings}, folder / "AlignScore-base.ckpt")

    def support(chunk, claim):
        first, second = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in (chunk, claim))
        tokens = [0, *first[: 508 - len(second)], 2, 2, *second, 2]
        pooled = _pooled(weights, "base_model", tokens, [0] * len(tokens), 2, 2, 1e-5)
        return float((weights["tri_layer.weight"] @ pooled + weights["tri_layer.bias"]).softmax(0)[0])

    return support
