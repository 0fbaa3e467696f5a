# AUEB's run 1957: the Synthesizer with the MedCLIP reranker.
format: 1
extends: [1718-synthesizer.yaml, parts/medclip.yaml]
steps:
  captions: {beams: 4}
submit: {captions: reranked}
