# Fine-tunes SmolVLM-256M with LoRA, for a few thousand images on two CPU cores. One epoch is too short for it to
# learn much from the image alone, so its prompt also holds predicted concepts and the captions of similar images.
# It writes several captions for each image, and keeps the caption or splice that agrees best with similar images'.
# The corpus needs concept labels as well as captions.
format: 1
device: cpu
steps:
  # The tower is much of the work. At its own 512 pixels and in fp32, it takes over four times as long.
  pixels: {use: decode, size: 320}
  base: {use: vlm, model: HuggingFaceTB/SmolVLM-256M-Instruct, tile: 320}
  vision: {use: vision_tokens, model: base, images: pixels, precision: int8, batch_size: 1}

  small: {use: decode, size: 224}
  dino: {use: embed, images: small, model: facebook/dinov2-small, pooling: both}
  quoted: {use: neighbours, embeddings: dino, count: 3}
  similar: {use: neighbours, embeddings: dino, count: 50}
  scores: {use: knn, embeddings: dino}
  concepts: {use: threshold, scores: scores, value: 0.2, never_empty: true}

  captioner:
    use: train_captioner
    features: vision
    neighbours: quoted
    concepts: concepts
    prompt: Caption.
    quoting: {words: 14, template: "{prompt} Similar:\n{references}"}
    max_tokens: 56
    lora: {dropout: 0}
    precision: native
    train: {epochs: 1, batch_size: 8, learning_rate: 1e-3, warmup_steps: 10, schedule: cosine, zero_stage: 1}
    resources: {workers: 2}
  samples:
    use: caption
    model: captioner
    features: vision
    neighbours: quoted
    concepts: concepts
    sample: true
    candidates: 12
    temperature: 0.6
    min_tokens: 28
    max_tokens: 40
    no_repeat_ngram: 3
    precision: native
    batch_size: 8
  captions: {use: consensus, of: [samples], against: [similar], splice: true, most: 1}
