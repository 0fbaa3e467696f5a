# Embeds images with a published encoder, for `raycap search` and `raycap duplicates`. `raycap embed` runs it.
format: 1
unlabelled: true
steps:
  pixels: {use: decode, size: 224}
  embeddings: {use: embed, images: pixels, model: google/siglip-base-patch16-224}
  thumbnails: {use: thumbnail, images: pixels}
