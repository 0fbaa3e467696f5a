# The main job on synthetic phantoms, with tiny models that start from random weights.
# `raycap demo` draws the phantoms and runs this.
format: 1
device: cpu
steps:
  pixels: {use: decode, size: 64}

  tagger:
    use: train_tagger
    images: pixels
    backbone: test_resnet
    pretrained: false
    train: {epochs: 6, batch_size: 32, learning_rate: 5e-3, schedule: cosine}
    resources: {cpus: 1}
  scores: {use: tag, model: tagger, images: pixels, resources: {workers: 1}}
  concepts: {use: threshold, scores: scores, search: grid, resources: {workers: 1}}

  base: {use: tiny_instructblip}
  vision: {use: vision_tokens, model: base, images: pixels, batch_size: 64, resources: {workers: 1}}
  captioner:
    use: train_captioner
    features: vision
    recipe: full
    train: {epochs: 16, batch_size: 32, learning_rate: 2e-3, warmup_steps: 20, schedule: cosine, patience: null}
    resources: {cpus: 1}
  captions: {use: caption, model: captioner, features: vision, beams: 3, max_tokens: 30, resources: {workers: 1}}

  # For the report's examples.
  features: {use: embed_tagger, model: tagger, images: pixels, resources: {workers: 1}}
  similar: {use: neighbours, embeddings: features, resources: {workers: 1}}
  explain:
    use: explain
    images: pixels
    captions: captions
    concepts: concepts
    tagger: tagger
    captioner: captioner
    features: vision
    resources: {workers: 1}

sweep:
  space:
    captions.beams: [1, 3]
  maximize: captions.rouge1
