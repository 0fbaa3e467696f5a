# Fine-tunes MedGemma-4B with LoRA and then with GRPO, for GPUs.
# Its weights are gated: accept their terms on the hub, and set HF_TOKEN.
format: 1
steps:
  pixels: {use: decode, size: 896}

  # For Qwen/Qwen3-VL-8B-Instruct, also set `pixels.size: 448` and `vision.store: false`. Its tokens of
  # ROCOv2 would take 2 TB at this size, and 0.5 TB at 448.
  base: {use: vlm, model: google/medgemma-4b-it}
  # MedGemma's tokens of ROCOv2 take 105 GB. With `store: false` they are recomputed in every epoch.
  vision: {use: vision_tokens, model: base, images: pixels}

  captioner:
    use: train_captioner
    features: vision
    train: {epochs: 3, batch_size: 64, learning_rate: 2e-4, warmup_steps: 100, schedule: cosine}
  supervised: &decoding
    use: caption
    model: captioner
    features: vision
    min_tokens: 10
    no_repeat_ngram: 3

  rewarded:
    use: train_grpo
    model: captioner
    features: vision
    reward: {rouge1: 0.5, bertscore: 0.5}
    samples: 4
    updates: 3
    train: {epochs: 1, batch_size: 32, learning_rate: 1e-5, keep: best_or_start}
  captions: {<<: *decoding, model: rewarded}
