# The ceiling of DS4DH's table 3: cluster RAG that asks with gold concepts. It is scored, and never submitted.
format: 1
extends: cluster-rag-097.yaml
steps:
  pixels: null
  tagger: null
  concepts: {use: gold_concepts}
