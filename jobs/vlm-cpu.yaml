# Fine-tunes SmolVLM-256M with LoRA, for a few thousand images on two CPU cores.
# The model writes several captions for each image, and the one that agrees best with similar images' is kept.
format: 1
device: cpu
steps:
  # The model's processor enlarges them to its own 512 pixels. A smaller `tile` is quicker, but sees far less.
  pixels: {use: decode, size: 320}

  base: {use: vlm, model: HuggingFaceTB/SmolVLM-256M-Instruct}
  vision: {use: vision_tokens, model: base, images: pixels, batch_size: 1}

  captioner:
    use: train_captioner
    features: vision
    prompt: Caption
    max_tokens: 64
    lora: {dropout: 0}
    train: {epochs: 2, batch_size: 8, learning_rate: 5e-4, warmup_steps: 10, schedule: cosine, zero_stage: 1}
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
  samples: {<<: *decoding, sample: true, candidates: 8, temperature: 0.6}

  dino: {use: embed, images: pixels, model: facebook/dinov2-small}
  similar: {use: neighbours, embeddings: dino, count: 100}
  captions: {use: consensus, of: [likeliest, samples], against: [similar], most: 1}
