# The chat refiners with small models, at about five CPU-seconds an image. docs/results.md has its scores.
format: 1
extends: quick.yaml
score_on: [test]
steps:
  dino: {use: embed, images: pixels, model: facebook/dinov2-small}
  three: {use: neighbours, embeddings: dino, count: 3}
  described: {use: describe, images: pixels, model: &vlm HuggingFaceTB/SmolVLM-256M-Instruct, max_tokens: 40}
  synthesized: &synthesize
    use: synthesize
    drafts: captions
    neighbours: three
    images: pixels
    model: *vlm
    reference_words: 30
    max_tokens: 40
  multisynthesized: {<<: *synthesize, tags: concepts}
  refined:
    use: refine
    drafts: captions
    neighbours: three
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    reference_words: 30
    max_tokens: 40
submit: {captions: captions}
sweep: null
