# AUEB's two ways to specialise a tagger for ultrasound (section 4.2). For another modality, change the CUI.
format: 1
resplit: {valid: 0.10, dev: 0.15}
steps:
  pixels: {use: decode, size: 224}

  others: {use: train_tagger, images: pixels, without: &ultrasound C0041618, freeze_norm: true}
  grown: {use: grow_tagger, model: others, images: pixels, modality: *ultrasound, freeze_norm: true}
  grown_scores: {use: tag, model: grown, images: pixels}
  two_phase: {use: threshold, scores: grown_scores, search: grid, grid_step: 0.1}

  masked: {use: alternate_tagger, images: pixels, modality: *ultrasound, freeze_norm: true}
  masked_scores: {use: tag, model: masked, images: pixels}
  alternating: {use: threshold, scores: masked_scores, search: grid, grid_step: 0.1}
