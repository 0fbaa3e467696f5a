# DS4DH's best caption run (CLEF 2025 Working Notes, table 2): fine-tuned InstructBLIP. The other runs extend it.
format: 1
steps:
  images: {use: decode, size: 224}
  base: {use: instructblip, model: Salesforce/instructblip-flan-t5-xl}
  vision: {use: vision_tokens, model: base, images: images}
  captioner:
    use: train_captioner
    features: vision
    recipe: ds4dh
    prompt: As a radiologist, caption this image. Say where any abnormality lies, what it is and how severe.
    train: {epochs: 15, batch_size: 15, learning_rate: 5e-6, clip: 1, patience: 3}
  captions:
    use: caption
    model: captioner
    features: vision
    beams: 3
    min_tokens: 5
    max_tokens: 80
    repetition_penalty: 1.5
    no_repeat_ngram: 3
