# Run twice, with test images added, changed and removed in between.
format: 1
device: cpu
shard_size: 4
keep_rows: [pixels]
steps:
  pixels: {use: decode, size: 16}
  base: {use: tiny_instructblip, width: 16, size: 16}
  vision: {use: vision_tokens, model: base, images: pixels}
  classes: {use: embed_tokens, features: vision}
  near: {use: knn, embeddings: classes, neighbours: 3}
  concepts: {use: threshold, scores: near}
