# DS4DH's RAG, which quotes similar images' captions in the prompt.
# To also train with the neighbours in the prompt, add `--set captioner.neighbours=similar`.
format: 1
extends: instructblip.yaml
steps:
  features: {use: embed_tokens, features: vision}
  similar: {use: neighbours, embeddings: features, count: 3, floor: 0.95}
  captions: {neighbours: similar, beams: 5, max_tokens: 120}
