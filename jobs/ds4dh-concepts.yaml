# DS4DH's image-to-sequence tagger, as in their best run. Their other runs each change one setting:
#   --set tagger.loss.focal=2          --set tagger.loss.smoothing=0.1      --set tagger.loss.mask_below=3
#   --set 'steps.vectors={use: concept_vectors}' --set tagger.vectors=vectors
# The paper gives no gamma or smoothing, so those two are the customary values.
format: 1
steps:
  pixels: {use: decode, size: 512, shape: shrink}
  tagger:
    use: train_sequence_tagger
    images: pixels
    decoder: {width: 16, feed_forward: 16, layers: 2, heads: 1, dropout: 0.1, positions: 32}
    augment: {rotate: 0.4, degrees: 45, light: 0.3, sharpen: 0.1, contrast: 0.1, crop: 0.1}
    train: {epochs: 500, batch_size: 64, learning_rate: 3e-3, weight_decay: 1e-5, patience: null}
  concepts: {use: tag_sequence, model: tagger, images: pixels, beams: 3}
