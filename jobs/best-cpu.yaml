# The best concept recipe found for CPUs: a soft vote of a CNN, and of k-NN and a probe on DINOv2.
# Its weights and k-NN settings were chosen by sweeps on the valid split of a ROCO sample.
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
    augment: {crop: 0.5, flip: 0.5}
    train: {epochs: 6, learning_rate: 1e-3, schedule: cosine, patience: null, keep: last}
  cnn: {use: tag, model: tagger, images: pixels}

  dino: {use: embed, images: pixels, model: facebook/dinov2-small}
  knn: {use: knn, embeddings: dino, neighbours: 60, temperature: 0.05}
  probe: {use: train_probe, embeddings: dino, min_count: 3}
  linear: {use: tag, model: probe, images: dino}

  mean: {use: blend, of: [cnn, knn, linear], weights: {cnn: 2, knn: 1, linear: 2}}
  concepts: {use: threshold, scores: mean}

sweep:
  space:
    mean.weights.cnn: [0, 0.5, 1, 2]
    mean.weights.linear: [0, 0.5, 1, 2]
  maximize: concepts.f1
