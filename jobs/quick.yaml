# The main job with small pretrained models, for a few thousand images on two CPU cores.
format: 1
device: cpu
steps:
  pixels: {use: decode, size: 224}

  tagger:
    use: train_tagger
    images: pixels
    backbone: resnet18.a1_in1k
    size: 160
    min_count: 10
    augment: {crop: 0.5}
    train: {epochs: 6, learning_rate: 1e-3, schedule: cosine, patience: null, keep: last}
  scores: {use: tag, model: tagger, images: pixels}
  concepts: {use: threshold, scores: scores, search: grid}

  base: {use: assemble_instructblip, vision: facebook/dinov2-small, language: google/flan-t5-small}
  vision: {use: vision_tokens, model: base, images: pixels}
  # The new Q-Former first learns to see, which needs no pass of the language model.
  bridge:
    use: train_joint
    features: vision
    recipe: bridge
    losses: {caption: 0, concepts: 1, words: 1}
    train: {epochs: 4, batch_size: 16, learning_rate: 5e-4, warmup_steps: 20, schedule: cosine, zero_stage: 1}
  captioner:
    use: train_joint
    model: bridge
    features: vision
    losses: {caption: 1, concepts: 1, words: 1}
    recipe: full
    qformer_rate: 0.2
    train:
      epochs: 3
      batch_size: 16
      accumulation: 2
      learning_rate: 5e-4
      weight_decay: 0.01
      warmup_steps: 20
      schedule: cosine
      zero_stage: 1
    resources: {workers: 2}
  captions:
    use: caption
    model: captioner
    features: vision
    beams: 3
    min_tokens: 20
    max_tokens: 60
    repetition_penalty: 1.5
    no_repeat_ngram: 3

sweep:
  space:
    captions.min_tokens: [5, 20, 28]
  maximize: captions.rouge1
