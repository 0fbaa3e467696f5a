# Captions images with a published vision-language model, with no labels and no training. `raycap caption` runs it.
format: 1
unlabelled: true
steps:
  pixels: {use: decode, size: 512, shape: pad}
  base: {use: vlm, model: Qwen/Qwen3-VL-2B-Instruct, own_shape: true}
  vision: {use: vision_tokens, model: base, images: pixels, dtype: float32}
  captions: {use: caption, model: base, features: vision, beams: 1}
