# Chooses among four beams of the step `captions`. Unzip MedCLIP's medclip-vit-pretrained.zip into the folder.
format: 1
steps:
  captions: {candidates: 4}
  padded: {use: decode, size: 224, shape: pad}
  reranked: {use: rerank, captions: captions, images: padded, model: ./medclip-vit, model_kind: medclip}
