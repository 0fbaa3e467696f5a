# AUEB's concept systems (CLEF 2025 Working Notes, table 5), each named after its run. The winner,
# run 1980, is submitted. The paper does not say whether MC(EB0) casts five votes in a Dual-L or one, as
# the intersection of its members. Here it casts five, which is the only reading that fits runs 1978 and 1983.
format: 1
resplit: {valid: 0.10, dev: 0.15}
steps:
  pixels: {use: decode, size: 224}
  folds: {use: split, repeat: 5}

  mc_tagger: &tagger
    use: train_tagger
    images: pixels
    split: folds
    backbone: efficientnet_b0.ra_in1k
    freeze_norm: true
    train:
      epochs: 100
      batch_size: 16
      learning_rate: 1e-3
      schedule: plateau
      plateau_factor: 0.1
      plateau_patience: 1
      patience: 3
    # One GPU each, so that members train side by side.
    resources: {workers: 1}
  eb0_tagger: {<<: *tagger, split: null}
  # The EfficientNet beside the Monte-Carlo members trains on train and valid, so nothing is left to stop it or
  # to tune its threshold. The paper gives neither: set its epochs to those that `eb0_tagger` kept.
  everything: {use: split, valid: 0}
  extra_tagger:
    <<: *tagger
    split: everything
    train: {epochs: 5, batch_size: 16, learning_rate: 1e-3, schedule: cosine, patience: null, keep: last}
  d121_tagger: {<<: *tagger, split: null, backbone: densenet121.tv_in1k}
  cn_tagger: {<<: *tagger, split: null, backbone: convnext_tiny.fb_in1k}

  mc_scores: {use: tag, model: mc_tagger, images: pixels}
  eb0_scores: {use: tag, model: eb0_tagger, images: pixels}
  extra_scores: {use: tag, model: extra_tagger, images: pixels}
  d121_scores: {use: tag, model: d121_tagger, images: pixels}
  cn_scores: {use: tag, model: cn_tagger, images: pixels}

  mc: {use: threshold, scores: mc_scores, split: folds, search: grid, grid_step: 0.1}
  eb0: {use: threshold, scores: eb0_scores, search: grid, grid_step: 0.1} # Run 1971
  extra: {use: threshold, scores: extra_scores, value: 0.4} # As in the authors' code
  d121: {use: threshold, scores: d121_scores, search: grid, grid_step: 0.1} # Run 1973
  cn: {use: threshold, scores: cn_scores, search: grid, grid_step: 0.1} # Run 1974
  run1985: {use: threshold, scores: eb0_scores, search: per_label}

  all_folds: {use: vote, of: [mc], rule: intersection}
  all_backbones: {use: vote, of: [extra, d121, cn], rule: intersection}
  run1970: {use: vote, of: [all_folds, all_backbones], rule: union}
  run1975: {use: vote, of: [mc, d121, cn, extra], level: 2}
  run1976: {use: vote, of: [mc, d121, extra], level: 2}
  run1977: {use: vote, of: [mc, extra], level: 2}
  run1978: {use: vote, of: [mc], level: 2}
  run1979: {use: vote, of: [eb0, d121], level: 2}
  run1980: {use: vote, of: [mc, d121, cn, extra], level: 3}
  run1981: {use: vote, of: [mc, d121, extra], level: 3}
  run1982: {use: vote, of: [mc, extra], level: 3}
  run1983: {use: vote, of: [mc], level: 3}
  run1984: {use: vote, of: [mc, d121], level: 3}
  run1986: {use: vote, of: [mc, cn, d121], rule: partial_intersection, level: 3}

submit: {concepts: run1980}

sweep:
  space:
    run1980.level: {integer: [1, 8]}
    run1980.rule: [at_least, partial_intersection]
    run1980.weights.d121: [0, 1, 2]
    run1980.weights.cn: [0, 1, 2]
    run1980.weights.extra: [0, 1, 2]
  maximize: run1980.f1
