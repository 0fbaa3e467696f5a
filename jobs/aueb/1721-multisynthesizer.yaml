# AUEB's run 1721: the Synthesizer with predicted tags, and without the neighbour's image.
format: 1
extends: [1718-synthesizer.yaml, parts/tags.yaml]
steps:
  captions: {tags: concepts, neighbour_images: 0, beams: 4, max_tokens: 112}
