# AUEB's run 1723: the Multisynthesizer on Llama 3.1, which reads text only.
format: 1
extends: 1721-multisynthesizer.yaml
steps:
  captions: {model: meta-llama/Meta-Llama-3.1-8B-Instruct, images: null}
