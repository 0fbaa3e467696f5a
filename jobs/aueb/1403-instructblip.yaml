# AUEB's run 1403 (CLEF 2025 Working Notes, table 8): fine-tuned InstructBLIP. The other runs extend it.
format: 1
resplit: {valid: 0.10, dev: 0.15}
steps:
  pixels: {use: decode, size: 224}
  base: {use: instructblip, model: Salesforce/instructblip-flan-t5-xl}
  vision: {use: vision_tokens, model: base, images: pixels}
  captioner:
    use: train_captioner
    features: vision
    recipe: aueb
    train: {epochs: 40, batch_size: 4, learning_rate: 5e-6, clip: 0, patience: 3}
  captions: {use: caption, model: captioner, features: vision, beams: 5, min_tokens: 5, max_tokens: 120}
