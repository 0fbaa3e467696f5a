# Fine-tunes SmolVLM-256M with LoRA, for a few thousand images on two CPU cores.
# The model writes several captions for each image, and the one that agrees best with similar images' is kept.
format: 1
device: cpu
steps:
  pixels: {use: decode, size: 384}

  # The tower is most of the work. At its own 512 pixels and in fp32, it takes three times as long.
  base: {use: vlm, model: HuggingFaceTB/SmolVLM-256M-Instruct, tile: 384}
  vision: {use: vision_tokens, model: base, images: pixels, precision: int8, batch_size: 1}

  captioner:
    use: train_captioner
    features: vision
    prompt: Caption
    max_tokens: 64
    lora: {dropout: 0}
    train: {epochs: 1, batch_size: 8, learning_rate: 5e-4, warmup_steps: 10, schedule: cosine, zero_stage: 1}
    resources: {workers: 2}
  likeliest: &decoding
    use: caption
    model: captioner
    features: vision
    beams: 3
    candidates: 3
    min_tokens: 22
    max_tokens: 48
    no_repeat_ngram: 3
    batch_size: 16
  samples: {<<: *decoding, sample: true, candidates: 6, temperature: 0.6}

  small: {use: decode, size: 224}
  dino: {use: embed, images: small, model: facebook/dinov2-small, pooling: both}
  similar: {use: neighbours, embeddings: dino, count: 100}
  captions: {use: consensus, of: [likeliest, samples], against: [similar], most: 1}
