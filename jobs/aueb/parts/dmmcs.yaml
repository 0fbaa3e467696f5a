# Guides the step `captions`. For fastText vectors, as the authors used, set `statistics.file`.
format: 1
extends: tags.yaml
steps:
  statistics: {use: dmmcs_statistics}
  captions:
    dmmcs: {statistics: statistics, tags: concepts, alpha: 0.1}
sweep:
  space:
    captions.dmmcs.alpha: [0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5]
  maximize: captions.rouge1
