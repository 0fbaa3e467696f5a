# The caption methods side by side, with small models. docs/results.md has its scores.
format: 1
extends: [quick.yaml, parts/agreed.yaml]
metrics: [bertscore_open]
score_on: [test]
steps:
  tagger: null
  scores: {use: kernel_ridge, embeddings: dino}
  concepts: {search: exact, never_empty: true}

  vision: &native {precision: native}
  bridge: *native
  captioner: *native
  captions: &decode
    use: caption
    model: captioner
    features: vision
    beams: 3
    min_tokens: 20
    max_tokens: 60
    repetition_penalty: 1.5
    no_repeat_ngram: 3
    precision: native

  # SCST is noisy, so it runs with two seeds.
  mixer: &mixer
    use: train_mixer
    model: captioner
    features: vision
    recipe: full
    qformer_rate: 0.2
    reward: {rouge1: 0.5, image_gain: 0.5}
    alpha: 0.98
    rising: false
    cut_penalty: 0.02
    samples: 3
    baseline: others
    explore: {temperature: 0.7, min_tokens: 20, max_tokens: 40, no_repeat_ngram: 3}
    train: &gently {epochs: 1, learning_rate: 5e-5, warmup_steps: 5, schedule: cosine, zero_stage: 1, keep: best_or_start}
    precision: native
    resources: {workers: 1, cpus: 1}
  scst: {<<: *decode, model: mixer}
  second_mixer: {<<: *mixer, train: {<<: *gently, seed: 1}}
  second_scst: {<<: *decode, model: second_mixer}

  statistics: {use: dmmcs_statistics}
  gold: {use: gold_concepts}
  dmmcs: {<<: *decode, dmmcs: {statistics: statistics, tags: concepts, alpha: 0.1}}
  dmmcs_gold: {<<: *decode, dmmcs: {statistics: statistics, tags: gold, alpha: 0.5}}

  samples: {<<: *decode, sample: true, candidates: 8, temperature: 0.7, max_tokens: 45, repetition_penalty: 1}
  consensus: {use: consensus, of: [samples], most: 1}

  reranked: {use: rerank, captions: samples, images: pixels, model: google/siglip-base-patch16-224, precision: native}

  forty: {use: neighbours, embeddings: dino, count: 40}
  retrieved: {use: consensus, of: [forty], most: 1}

  close: {use: neighbours, embeddings: dino, count: 3, floor: 0.85}
  rag: {<<: *decode, neighbours: close}
  meanings: {use: concept_vectors, model: sentence-transformers/all-MiniLM-L6-v2, pooling: mean}
  on_topic: {use: topic_neighbours, embeddings: dino, concepts: concepts, vectors: meanings, floor: 0.85, weighted: true}
  cluster_rag: {<<: *decode, neighbours: on_topic}

  aligner:
    use: train_aligner
    drafts: captions
    model: google/flan-t5-small
    held_out: true
    precision: native
    train: &briefly
      epochs: 2
      accumulation: 2
      learning_rate: 4e-4
      weight_decay: 0.01
      warmup_steps: 10
      schedule: cosine
      zero_stage: 1
  aligned: &rewrite
    use: rewrite
    model: aligner
    drafts: captions
    beams: 3
    min_tokens: 20
    max_tokens: 60
    repetition_penalty: 1.5
    no_repeat_ngram: 3
    precision: native
  fuser:
    use: train_fuser
    drafts: [captions, retrieved]
    model: google/flan-t5-small
    held_out: true
    precision: native
    decoding: {max_tokens: 40}
    train: *briefly
  fused: {<<: *rewrite, model: fuser, drafts: [captions, retrieved]}

submit: {captions: captions}

sweep:
  space:
    dmmcs.dmmcs.alpha: [0.1, 0.3, 0.5, 0.7]
  maximize: dmmcs.rouge1
