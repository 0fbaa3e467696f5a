# AUEB's run 1718: Idefics2 rewrites InstructBLIP's draft, given the image and its five nearest neighbours.
format: 1
extends: [1403-instructblip.yaml, parts/tagger.yaml]
steps:
  drafts: {use: caption, model: captioner, features: vision, beams: 5, min_tokens: 5, max_tokens: 120}
  features: {use: embed_tagger, model: tagger, images: pixels}
  # The paper also retrieves from the dev split, on which nothing could then be scored.
  similar: {use: neighbours, embeddings: features, count: 5, pool: [train, valid]}
  captions:
    use: synthesize
    drafts: drafts
    neighbours: similar
    images: pixels
    neighbour_images: 1
    neighbour_splits: [train, valid]
    model: HuggingFaceM4/idefics2-8b
    quantize: nf4
    max_tokens: 50
submit: {captions: captions}
