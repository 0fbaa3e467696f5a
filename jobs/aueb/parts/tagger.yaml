# The CNN-FFNN tagger of run 1971, whose features the Synthesizers retrieve with.
format: 1
steps:
  tagger: {use: train_tagger, images: pixels, backbone: efficientnet_b0.ra_in1k, freeze_norm: true}
