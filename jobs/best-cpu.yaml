# The best recipes found for CPUs: two frozen encoders, and kernel ridge regression on their embeddings.
format: 1
device: cpu
steps:
  pixels: {use: decode, size: 224}
  dino: {use: embed, images: pixels, model: facebook/dinov2-small, pooling: both}
  siglip: {use: embed, images: pixels, model: google/siglip-base-patch16-224, pooling: both}
  both: {use: join_embeddings, of: [dino, siglip]}

  # The penalty and the threshold are the best in leave-one-out on the ROCO sample. `raycap sweep` fits them to your data.
  scores: {use: kernel_ridge, embeddings: both, penalty: 0.25}
  concepts: {use: threshold, scores: scores, value: 0.35, never_empty: true}

  similar: {use: neighbours, embeddings: both, count: 400}
  captions: {use: compose, embeddings: both, neighbours: similar}

sweep:
  space:
    scores.sharpness: [1, 2, 4]
    scores.penalty: [0.25, 1]
    concepts.value: [0.25, 0.3, 0.35, 0.4]
  maximize: concepts.f1
