# LoRA on a vision-language model of Gemma 3's family.
format: 1
device: cpu
shard_size: 16
steps:
  pixels: {use: decode, size: 32}
  base: {use: vlm, model: ./gemma}
  vision: {use: vision_tokens, model: base, images: pixels}
  captioner: {use: train_captioner, features: vision, train: {epochs: 4, batch_size: 8, learning_rate: 0.02}}
  captions: {use: caption, model: captioner, features: vision, max_tokens: 8}
