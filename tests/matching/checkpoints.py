"""Tiny checkpoints in the published layouts, each with a plain computation of its vectors."""

import json
import re
from string import ascii_lowercase, digits

import numpy as np
import torch
import transformers as hf
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.models.florence2.modeling_florence2 import Florence2VisionBackbone

SHAPE = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SHAPE | {"image_size": 32, "patch_size": 8}
LETTERS = ascii_lowercase + digits + ".,-<>|[]/"


def shaken(model):
    """Fresh biases are 0 and fresh norms 1, which would hide a weight loaded in the wrong place."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def clip_tokenizer(folder):
    pieces = [*LETTERS, *(f"{letter}</w>" for letter in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return hf.CLIPTokenizer.from_pretrained(folder)


def bert_tokenizer(folder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{each}" for each in LETTERS)]
    (folder / "vocab.txt").write_text("\n".join(pieces))
    return hf.BertTokenizer.from_pretrained(folder)


def _processed(processor, pixels):
    return processor(list(pixels.numpy()), return_tensors="pt")["pixel_values"]


def clip(folder):
    tokenizer = clip_tokenizer(folder)
    text = SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = shaken(hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)))
    processor = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)

    def vectors(pixels, text):
        tokens = tokenizer(text, truncation=True, max_length=77, return_tensors="pt")
        output = model(**tokens, pixel_values=_processed(processor, pixels))
        return output.image_embeds, output.text_embeds

    return vectors


def siglip(folder):
    tokenizer = bert_tokenizer(folder)
    text = SHAPE | {"vocab_size": len(tokenizer)}
    model = shaken(hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=VISION)))
    processor = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)

    def vectors(pixels, text):
        tokens = tokenizer(text, truncation=True, padding="max_length", max_length=64, return_tensors="pt")
        output = model(input_ids=tokens["input_ids"], pixel_values=_processed(processor, pixels))
        return output.image_embeds, output.text_embeds

    return vectors


def biomedclip(folder):
    import open_clip

    tokenizer = bert_tokenizer(folder)
    tokenizer.save_pretrained(folder)
    hf.BertConfig(**SHAPE, vocab_size=len(tokenizer)).save_pretrained(folder / "bert")
    config = {
        "embed_dim": 8,
        "vision_cfg": {
            "timm_model_name": "test_vit",
            "image_size": 160,
            "timm_pool": "",
            "timm_proj": "linear",
        },
        "text_cfg": {
            "hf_model_name": str(folder / "bert"),
            "hf_tokenizer_name": "nobody/not-needed",
            "hf_model_pretrained": False,
            "hf_proj_type": "mlp",
            "hf_pooler_type": "cls_last_hidden_state_pooler",
            "context_length": 40,
        },
    }
    statistics = {"mean": [0.5] * 3, "std": [0.25] * 3}
    (folder / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": statistics})
    )
    model = shaken(open_clip.CustomTextCLIP(**config))
    torch.save(model.state_dict(), folder / "open_clip_pytorch_model.bin")

    def vectors(pixels, text):
        tokens = tokenizer(text, truncation=True, max_length=40, return_tensors="pt")
        first = model.text.transformer(**tokens).last_hidden_state[:, 0]
        return model.visual((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25), model.text.proj(first)

    return vectors


def medclip(folder):
    tokenizer = bert_tokenizer(folder)
    swin = shaken(hf.SwinModel(hf.SwinConfig(embed_dim=8, depths=[2, 1, 3, 1], num_heads=[1, 2, 2, 4])))
    shape = {"hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    bert = shaken(hf.BertModel(hf.BertConfig(**shape, vocab_size=len(tokenizer))))
    heads = {"vision": torch.randn(8, 64), "text": torch.randn(8, 128)}
    weights = {
        "logit_scale": torch.tensor(2.6),
        "text_model.model.embeddings.position_ids": torch.arange(512),
    }
    for side, model in (("vision", swin), ("text", bert)):
        # Saving restores the names of transformers 4, which the published checkpoint has.
        model.save_pretrained(folder / side)
        saved = load_file(folder / side / "model.safetensors")
        weights |= {f"{side}_model.model.{name}": each for name, each in saved.items()}
        weights[f"{side}_model.projection_head.weight"] = heads[side]
    block = "vision_model.model.encoder.layers.0.blocks.0.attention.self"
    assert f"{block}.query.weight" in weights
    weights[f"{block}.relative_position_index"] = torch.zeros(49, 49, dtype=torch.long)
    torch.save(weights, folder / "pytorch_model.bin")

    def vectors(pixels, text):
        grey = torch.tensor(np.stack([Image.fromarray(each).convert("L") for each in pixels.numpy()]))
        images = ((grey / 255 - 0.58628) / 0.27950)[:, None].repeat(1, 3, 1, 1)
        tokens = tokenizer(text, truncation=True, max_length=77, return_tensors="pt")
        states = bert(**tokens, output_hidden_states=True).hidden_states
        mean = torch.stack([states[1], states[2], states[-1]]).mean((0, 2))
        return swin(images).pooler_output @ heads["vision"].T, mean @ heads["text"].T

    return vectors


def medimageinsight(folder):
    """The oracle is transformers' own DaViT (in Florence-2) and CLIP's layers without their causal mask."""
    folder = folder / "2024.09.27"
    tokenizer = clip_tokenizer(folder / "language_model/clip_tokenizer_4.16.2")
    widths, heads, depths = [8, 16, 24, 32], [1, 2, 2, 4], [1, 1, 2, 1]
    shape = hf.Florence2VisionConfig(
        embed_dim=widths, num_heads=heads, num_groups=heads, depths=depths, window_size=3
    )
    davit, norm = shaken(Florence2VisionBackbone(shape)), shaken(torch.nn.LayerNorm(32))
    words = shaken(
        hf.CLIPTextModel(hf.CLIPTextConfig(**SHAPE, vocab_size=len(tokenizer), layer_norm_eps=1e-12))
    )
    words = getattr(words, "text_model", words)
    weights = {"image_projection": torch.randn(32, 8), "lang_projection": torch.randn(16, 8)}
    weights |= {f"image_encoder.{_davit_name(name)}": each for name, each in davit.state_dict().items()}
    weights |= {f"image_encoder.norms.{name}": each for name, each in norm.state_dict().items()}
    weights |= {f"lang_encoder.{name}": each.detach() for name, each in _text_weights(words).items()}
    (folder / "vision_model").mkdir()
    save_file(weights | {"logit_scale": torch.ones([])}, folder / "vision_model/medimageinsigt-v1.0.0.pt")
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    spec = {"DIM_EMBED": widths, "NUM_HEADS": heads, "NUM_GROUPS": heads, "DEPTHS": depths}
    spec |= {"WINDOW_SIZE": 3, "PATCH_SIZE": [7, 3, 3, 3]}
    config = {
        "IMAGE_ENCODER": {"IMAGE_SIZE": [64, 64], "IMAGE_MEAN": mean, "IMAGE_STD": std, "SPEC": spec},
        "LANG_ENCODER": {"CONTEXT_LENGTH": 77, "WIDTH": 16, "HEADS": 2, "LAYERS": 2, "AUTOGRESSIVE": False},
        "UNICL_MODEL": {"DIM_PROJECTION": 8},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))

    def vectors(pixels, text):
        images = ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
        pooled = norm(davit(images).last_hidden_state.mean((2, 3)))
        tokens = tokenizer(text, truncation=True, max_length=77, return_tensors="pt")["input_ids"]
        states = words.embeddings(tokens)
        for layer in words.encoder.layers:
            states = layer(states, torch.zeros(1, 1, tokens.shape[1], tokens.shape[1]))
        end = words.final_layer_norm(states)[:, tokens.argmax()]
        return pooled @ weights["image_projection"], end @ weights["lang_projection"]

    return vectors


def _davit_name(name):
    attention = "window_attn" if "spatial_block" in name else "channel_attn"
    for ours, published in {
        r"(convs\.\d)\.conv": r"\1.proj",
        r"_attn\.": "_attn.fn.",
        r"\.ffn\.": ".ffn.fn.net.",
        r"\.norm1": f".{attention}.norm",
        r"\.norm2": ".ffn.norm",
        r"\.conv([12])": r".conv\1.fn.dw",
    }.items():
        name = re.sub(ours, published, name)
    return name


def _text_weights(model):
    weights = {
        "token_embedding.weight": model.embeddings.token_embedding.weight,
        "positional_embedding": model.embeddings.position_embedding.weight,
    }
    modules = {"ln_final": model.final_layer_norm}
    for index, layer in enumerate(model.encoder.layers):
        attention, block = layer.self_attn, f"resblocks.{index}"
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        for kind in ("weight", "bias"):
            weights[f"{block}.attn.in_proj_{kind}"] = torch.cat([getattr(part, kind) for part in parts])
        modules |= {f"{block}.ln_1": layer.layer_norm1, f"{block}.ln_2": layer.layer_norm2}
        modules |= {f"{block}.mlp.c_fc": layer.mlp.fc1, f"{block}.mlp.c_proj": layer.mlp.fc2}
        modules[f"{block}.attn.out_proj"] = attention.out_proj
    return weights | {
        f"{name}.{kind}": each
        for name, module in modules.items()
        for kind, each in module.state_dict().items()
    }
