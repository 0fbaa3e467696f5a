# DS4DH's cluster RAG with the stricter floor on concept similarity.
format: 1
extends: cluster-rag.yaml
steps:
  similar: {concept_floor: 0.97}
