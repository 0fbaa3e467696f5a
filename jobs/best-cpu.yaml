# The best recipes found for CPUs: two frozen encoders, and kernel ridge regression on their embeddings.
format: 1
device: cpu
steps:
  pixels: {use: decode, size: 224}
  dino: {use: embed, images: pixels, model: facebook/dinov2-small, pooling: both}
  siglip: {use: embed, images: pixels, model: google/siglip-base-patch16-224, pooling: both}
  both: {use: join_embeddings, of: [dino, siglip]}

  scores: {use: kernel_ridge, embeddings: both}
  concepts: {use: expected_f1, scores: scores}

  similar: {use: neighbours, embeddings: both, count: 400}
  captions: {use: compose, embeddings: both, neighbours: similar}

sweep:
  space:
    scores.sharpness: [1, 2, 4]
    scores.penalty: [0.5, 1, 2]
  maximize: concepts.f1
