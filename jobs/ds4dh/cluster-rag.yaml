# DS4DH's cluster RAG, which asks with the concepts that their sequence tagger predicts.
format: 1
extends: [rag.yaml, ../ds4dh-concepts.yaml]
steps:
  meanings: {use: concept_vectors, model: ncbi/MedCPT-Query-Encoder}
  similar:
    use: topic_neighbours
    embeddings: features
    concepts: concepts
    vectors: meanings
    distance: 5
    weighted: true
    count: 3
    floor: 0.95
    concept_floor: 0.95
  captions: {beams: 4, max_tokens: 80}
