# AUEB's run 1669: Flan-T5 learns to fuse the captions of three models that are not fine-tuned.
format: 1
extends: [1403-instructblip.yaml, parts/tagger.yaml]
steps:
  base: null
  vision: null
  captioner: null
  by_llava: {use: describe, images: pixels, model: llava-hf/llava-1.5-7b-hf}
  by_idefics: {use: describe, images: pixels, model: HuggingFaceM4/idefics2-8b}
  # Llama 3.1 sees no image, and the paper does not say what it was given. Here it gets a draft and neighbours.
  features: {use: embed_tagger, model: tagger, images: pixels}
  similar: {use: neighbours, embeddings: features, count: 5}
  by_llama: {use: synthesize, drafts: by_idefics, neighbours: similar, model: meta-llama/Meta-Llama-3.1-8B-Instruct}
  fuser:
    use: train_fuser
    drafts: &drafts [by_llava, by_idefics, by_llama]
    model: google/flan-t5-large
    train: {epochs: 10, batch_size: 1, learning_rate: 1e-4, clip: 0, patience: 3}
  captions: {use: rewrite, model: fuser, drafts: *drafts, beams: 4, max_tokens: 120}
submit: {captions: captions}
