# A consensus caption, on top of quick.yaml. Its candidates are two captioners' captions and those of 300
# similar images. It takes the one that agrees best with the 100 most similar.
format: 1
steps:
  dino: {use: embed_tokens, features: vision}
  three: {use: neighbours, embeddings: dino, count: 3}
  reader:
    use: train_captioner
    model: captioner
    features: vision
    neighbours: three
    quoting: {words: 20}
    recipe: full
    qformer_rate: 0.2
    precision: native
    train:
      epochs: 1
      accumulation: 2
      learning_rate: 4e-4
      weight_decay: 0.01
      warmup_steps: 10
      schedule: cosine
      zero_stage: 1
  rag_trained: &read
    use: caption
    model: reader
    features: vision
    neighbours: three
    min_tokens: 20
    max_tokens: 60
    repetition_penalty: 1.5
    no_repeat_ngram: 3
    precision: native
  rag_samples:
    <<: *read
    sample: true
    candidates: 12
    temperature: 0.7
    min_tokens: 24
    max_tokens: 45
    repetition_penalty: 1
  near: {use: neighbours, embeddings: dino, count: 100}
  wide: {use: neighbours, embeddings: dino, count: 300}
  agreed: {use: consensus, of: [captions, rag_trained, rag_samples, wide], against: [near], most: 1}
