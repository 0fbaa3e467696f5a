# Every concept method side by side, sized for a few thousand images on two CPU cores.
format: 1
device: cpu
steps:
  pixels: {use: decode, size: 224}
  small: {use: decode, size: 64}

  # Frozen encoders
  dino: {use: embed, images: pixels, model: facebook/dinov2-small, pooling: both}
  dino_knn: {use: knn, embeddings: dino, neighbours: 20}
  dino_probe: {use: train_probe, embeddings: dino, min_count: 3, resources: &one {cpus: 1}}
  dino_linear: {use: tag, model: dino_probe, images: dino, resources: &lone {workers: 1, cpus: 1}}
  knn: {use: threshold, scores: dino_knn}
  probe: {use: threshold, scores: dino_linear}
  dino_ridge: {use: kernel_ridge, embeddings: dino}
  ridge: {use: threshold, scores: dino_ridge}

  # AUEB's CNN-FFNN, and the ways to threshold it
  tagger: &cnn
    use: train_tagger
    images: pixels
    backbone: resnet18.a1_in1k
    size: 160
    min_count: 10
    augment: {crop: 0.5, flip: 0.5}
    train: {epochs: 6, learning_rate: 1e-3, schedule: cosine, patience: null, keep: last}
    precision: native
    resources: *one
  scores: {use: tag, model: tagger, images: pixels, resources: *lone}
  cnn: {use: threshold, scores: scores}
  cnn_grid: {use: threshold, scores: scores, search: grid, grid_step: 0.1}
  cnn_per_label: {use: threshold, scores: scores, search: per_label}
  cnn_shrunk: {use: threshold, scores: scores, search: shrunk}
  cnn_expected: {use: expected_f1, scores: scores}

  # Ensembles of the three
  union: {use: vote, of: &three [cnn, knn, probe], rule: union}
  intersection: {use: vote, of: *three, rule: intersection}
  dual2: {use: vote, of: *three, level: 2}
  partial: {use: vote, of: *three, rule: partial_intersection, level: 2}
  mean: {use: blend, of: [scores, dino_knn, dino_linear]}
  soft: {use: threshold, scores: mean}
  soft_expected: {use: expected_f1, scores: mean}

  # Monte-Carlo splits and ultrasound specialisation, on smaller images. `small_cnn` is their baseline.
  folds: {use: split, repeat: 3}
  mc_tagger: &brief
    <<: *cnn
    images: small
    size: null
    split: folds
    train: &three_epochs {epochs: 3, learning_rate: 1e-3, schedule: cosine, patience: null, keep: last}
  mc_scores: {use: tag, model: mc_tagger, images: small, resources: *lone}
  mc: {use: threshold, scores: mc_scores, split: folds}
  mc_dual2: {use: vote, of: [mc], level: 2}

  small_tagger: {<<: *brief, split: null}
  small_scores: {use: tag, model: small_tagger, images: small, resources: *lone}
  small_cnn: {use: threshold, scores: small_scores}

  others: {<<: *brief, split: null, without: C0041618}
  grown: &grow
    use: grow_tagger
    model: others
    images: small
    min_count: 10
    train: *three_epochs
    precision: native
    resources: *one
  grown_scores: {use: tag, model: grown, images: small, resources: *lone}
  two_phase: {use: threshold, scores: grown_scores}
  rehearsed: {<<: *grow, rehearsal: 3}
  rehearsed_scores: {use: tag, model: rehearsed, images: small, resources: *lone}
  two_phase_cured: {use: threshold, scores: rehearsed_scores}
  masked: {<<: *brief, use: alternate_tagger, split: null}
  masked_scores: {use: tag, model: masked, images: small, resources: *lone}
  alternating: {use: threshold, scores: masked_scores}
  interleaved: {<<: *brief, use: alternate_tagger, split: null, counted_from: 30, turns: 100}
  interleaved_scores: {use: tag, model: interleaved, images: small, resources: *lone}
  alternating_cured: {use: threshold, scores: interleaved_scores}

  # DS4DH's sequence tagger
  plain_model: &sequence
    use: train_sequence_tagger
    images: small
    train: {epochs: 15, batch_size: 32, learning_rate: 6e-3, schedule: cosine}
    resources: *one
  focal_model: {<<: *sequence, loss: {focal: 2}}
  smoothed_model: {<<: *sequence, loss: {smoothing: 0.1}}
  masked_model: {<<: *sequence, loss: {mask_below: 3}}
  names: {use: concept_vectors, model: sentence-transformers/all-MiniLM-L6-v2, pooling: mean}
  vectors_model: {<<: *sequence, vectors: names}
  pretrained_model:
    <<: *sequence
    backbone: resnet18.a1_in1k
    decoder: {width: 64}
    train: {epochs: 5, batch_size: 32, learning_rate: 4e-3, schedule: cosine}
    precision: native
  sequence: &write {use: tag_sequence, model: plain_model, images: small, resources: *lone}
  sequence_focal: {<<: *write, model: focal_model}
  sequence_smoothed: {<<: *write, model: smoothed_model}
  sequence_masked: {<<: *write, model: masked_model}
  sequence_vectors: {<<: *write, model: vectors_model}
  sequence_pretrained: {<<: *write, model: pretrained_model, min_concepts: 1}

submit: {concepts: soft_expected}
