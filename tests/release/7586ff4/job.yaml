# As small a job as writes every kind of stored file.
format: 1
device: cpu
shard_size: 16
metrics: [bertscore_open, rouge_l, name_f1]
metric_models: &text {bertscore_open: ./text}
score_on: [valid, test]
tracking: {mlflow: {uri: ./mlruns}}
steps:
  pixels: {use: decode, size: 32}
  draw: {use: split}
  tagger: {use: train_tagger, images: pixels, backbone: test_resnet, pretrained: false, train: &short {epochs: 2, batch_size: 8}}
  scores: {use: tag, model: tagger, images: pixels}
  features: {use: embed_tagger, model: tagger, images: pixels}
  probe: {use: train_probe, embeddings: features, train: *short}
  probed: {use: tag, model: probe, images: features}
  near: {use: knn, embeddings: features, neighbours: 3}
  drawn: {use: knn, embeddings: features, split: draw}
  mean: {use: blend, of: [scores, probed, near]}
  cut: {use: threshold, scores: mean}
  labelwise: {use: threshold, scores: near, search: per_label}
  expected: {use: expected_f1, scores: drawn}
  vectors: {use: concept_vectors, model: ./text}
  sequence: {use: train_sequence_tagger, images: pixels, vectors: vectors, train: *short}
  written: {use: tag_sequence, model: sequence, images: pixels}
  concepts: {use: vote, of: [cut, labelwise, expected, written], level: 2}
  gold: {use: gold_concepts}

  base: {use: tiny_instructblip, width: 16, size: 16}
  vision: {use: vision_tokens, model: base, images: pixels}
  classes: {use: embed_tokens, features: vision}
  similar: {use: neighbours, embeddings: features, index: {kind: hnsw}}
  topical: {use: topic_neighbours, embeddings: classes, concepts: gold, vectors: vectors}
  captioner: {use: train_captioner, features: vision, recipe: full, train: {epochs: 30, batch_size: 8, learning_rate: 0.01}}
  mixer: {use: train_mixer, model: captioner, features: vision, lora: {rank: 2}, explore: {max_tokens: 8}, train: *short}
  statistics: {use: dmmcs_statistics, model: ./text}
  drafts: {use: caption, model: mixer, features: vision, candidates: 2, max_tokens: 20, dmmcs: {statistics: statistics, tags: cut}}
  fuser: {use: train_fuser, model: ./t5, drafts: [drafts], stop_on: loss, train: *short}
  fused: {use: rewrite, model: fuser, drafts: drafts, max_tokens: 4}
  refined: {use: refine, drafts: drafts, neighbours: similar, endpoint: {model: refusing}, max_failures: 1}
  synthesized: {use: synthesize, drafts: drafts, neighbours: similar, tags: cut, endpoint: {model: answering}}
  captions: {use: consensus, of: [drafts, similar], metric: bertscore_open, metric_models: *text}
  explain: {use: explain, images: pixels, captions: drafts, concepts: cut, tagger: tagger, captioner: mixer, features: vision}
submit: {concepts: concepts, captions: captions}
sweep:
  space: {drafts.beams: [2, 4]}
  maximize: drafts.rouge1
