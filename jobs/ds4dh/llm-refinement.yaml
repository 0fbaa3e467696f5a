# DS4DH's refinement by DeepSeek-R1. The captions go to the endpoint, so name one that may see them.
format: 1
extends: cluster-rag-097.yaml
steps:
  captions: {neighbours: null}
  refined:
    use: refine
    drafts: captions
    neighbours: similar
    endpoint: {url: "http://127.0.0.1:8000/v1", model: deepseek-ai/DeepSeek-R1}
    sample: true
    temperature: 0.1
    # Its reasoning counts toward the limit.
    max_tokens: 1024
