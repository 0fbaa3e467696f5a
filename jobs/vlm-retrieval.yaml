# No training: a large vision-language model is shown the captions of three images that MedSigLIP finds alike.
# The runner-up of ImageCLEF 2026 worked in this way. The choice of Qwen3-VL and the prompt are raycap's.
# MedSigLIP's weights are gated: accept their terms on the hub, and set HF_TOKEN.
format: 1
steps:
  pixels: {use: decode, size: 448}

  siglip: {use: embed, images: pixels, model: google/medsiglip-448}
  similar: {use: neighbours, embeddings: siglip, count: 3}

  base: {use: vlm, model: Qwen/Qwen3-VL-8B-Instruct}
  # Each image is captioned once, so its tokens are not worth storing.
  vision: {use: vision_tokens, model: base, images: pixels, store: false}
  captions:
    use: caption
    model: base
    features: vision
    neighbours: similar
    prompt: >-
      Write the caption that this radiology image would have in a journal article.
      Use one or two sentences, and answer with the caption alone.
    beams: 1
    batch_size: 16
