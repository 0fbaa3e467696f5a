"""Tiny checkpoints in the layouts of CheXbert and RadGraph-XL. Their weights never vary."""

import json
from zlib import crc32

import numpy as np
import torch
import transformers as hf

WORDS = "no small large left right pleural effusion lung is clear heart ct of the chest with a . , ( ) % ##s"
WIDTH, HIDDEN, WIDEST = 16, 12, 3
ENTITIES = ["", "Anatomy::definitely present", "Observation::definitely present", "Observation::uncertain"]
RELATIONS = ["modify", "located_at"]


def _drawn(shapes):
    def draw(name, shape):
        values = np.random.RandomState(crc32(name.encode())).normal(0, 0.5, shape)
        return torch.tensor(values + ("LayerNorm.weight" in name), dtype=torch.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def _linear(prefix, inputs, outputs):
    return {f"{prefix}.weight": (outputs, inputs), f"{prefix}.bias": (outputs,)}


def _encoder(prefix, bert):
    model = hf.BertModel(hf.AutoConfig.from_pretrained(bert))
    return {prefix + name: each.shape for name, each in model.state_dict().items()}


def bert(folder):
    """A shape and a tokenizer, with no weights."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    shape = {"hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.BertConfig(vocab_size=len(tokens), **shape).save_pretrained(folder)
    hf.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)


def chexbert(folder, bert):
    shapes = _encoder("module.bert.", bert)
    for head in range(14):
        shapes |= _linear(f"module.linear_heads.{head}", WIDTH, 4 if head < 13 else 2)
    folder.mkdir()
    torch.save({"epoch": 1, "model_state_dict": _drawn(shapes)}, folder / "chexbert.pth")


def radgraph(folder, bert):
    entities, relations, span = "radgraph-xl__ner_labels", "radgraph-xl__relation_labels", 2 * WIDTH + 4
    shapes = _encoder("_embedder.token_embedder_bert._matched_embedder.transformer_model.", bert)
    shapes["_endpoint_span_extractor._span_width_embedding.weight"] = (WIDEST, 4)
    entity, mention = f"_ner._ner_scorers.{entities}", f"_relation._mention_pruners.{relations}._scorer"
    for hidden, inputs, last, outputs in (
        (f"{entity}.0._module", span, f"{entity}.1._module", len(ENTITIES) - 1),
        (f"{mention}.0._module", span, f"{mention}.1._module", 1),
        (
            f"_relation._relation_feedforwards.{relations}",
            3 * span,
            f"_relation._relation_scorers.{relations}",
            2,
        ),
    ):
        shapes |= _linear(f"{hidden}._linear_layers.0", inputs, HIDDEN)
        shapes |= _linear(f"{hidden}._linear_layers.1", HIDDEN, HIDDEN) | _linear(last, HIDDEN, outputs)
    (folder / "vocabulary").mkdir(parents=True)
    torch.save(_drawn(shapes), folder / "weights.th")
    for name, labels in ((entities, ENTITIES), (relations, RELATIONS)):
        (folder / "vocabulary" / f"{name}.txt").write_text("".join(f"{each}\n" for each in labels))
    embedder = {"token_embedders": {"bert": {"model_name": bert, "max_length": 12}}}
    model = {"embedder": embedder, "modules": {"relation": {"spans_per_word": 0.5}}}
    (folder / "config.json").write_text(json.dumps({"model": model}))
