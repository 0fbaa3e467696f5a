# For a corpus whose reports cover one to three images each.
format: 1
device: cpu
shard_size: 4
steps:
  pixels: {use: decode, size: 16}
  base: {use: tiny_instructblip, width: 16, size: 16}
  vision: {use: vision_tokens, model: base, images: pixels}
  classes: {use: embed_tokens, features: vision}
  probe: {use: train_probe, embeddings: classes, train: {epochs: 20, batch_size: 8, learning_rate: 0.03}}
  scores: {use: tag, model: probe, images: classes}
  concepts: {use: threshold, scores: scores}
  captioner: {use: train_captioner, features: vision, recipe: full, train: {epochs: 30, batch_size: 8, learning_rate: 0.01}}
  captions: {use: caption, model: captioner, features: vision, max_tokens: 16}
