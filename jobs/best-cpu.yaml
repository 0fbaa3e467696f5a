# The best recipes found for CPUs. Concepts are a soft vote of a CNN, and of k-NN and a probe on DINOv2.
# Its weights, the k-NN settings and the caption recipe were chosen on the valid split of a ROCO sample.
format: 1
extends: [quick.yaml, parts/agreed.yaml]
steps:
  scores: null
  cnn: {use: tag, model: tagger, images: pixels}

  knn: {use: knn, embeddings: dino, neighbours: 60, temperature: 0.05}
  probe: {use: train_probe, embeddings: dino, min_count: 3}
  linear: {use: tag, model: probe, images: dino}

  mean: {use: blend, of: [cnn, knn, linear], weights: {cnn: 2, knn: 1, linear: 2}}
  concepts: {scores: mean, search: exact}

sweep:
  space:
    mean.weights.cnn: [0, 0.5, 1, 2]
    mean.weights.linear: [0, 0.5, 1, 2]
  maximize: concepts.f1
