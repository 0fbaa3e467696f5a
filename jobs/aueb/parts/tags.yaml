# That tagger's concepts.
format: 1
extends: tagger.yaml
steps:
  scores: {use: tag, model: tagger, images: pixels}
  concepts: {use: threshold, scores: scores, search: grid, grid_step: 0.1}
