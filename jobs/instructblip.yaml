# The main job at full size, for GPUs: EfficientNet-B0, and InstructBLIP Flan-T5-XL with LoRA.
format: 1
steps:
  pixels: {use: decode, size: 224}

  tagger: {use: train_tagger, images: pixels, train: {batch_size: 64}}
  scores: {use: tag, model: tagger, images: pixels}
  concepts: {use: threshold, scores: scores}

  base: {use: instructblip, model: Salesforce/instructblip-flan-t5-xl}
  # ROCOv2's tokens take 58 GB. With `store: false` they are recomputed in every epoch.
  vision: {use: vision_tokens, model: base, images: pixels}
  captioner:
    use: train_captioner
    features: vision
    # For the papers' own training, set `recipe: aueb` or `recipe: ds4dh`, with a rate of 5e-6.
    recipe: lora
    train: {epochs: 10, batch_size: 64, learning_rate: 1e-4, warmup_steps: 200, schedule: cosine}
  captions:
    use: caption
    model: captioner
    features: vision
    beams: 3
    min_tokens: 5
    max_tokens: 80
    repetition_penalty: 1.5
    no_repeat_ngram: 3
