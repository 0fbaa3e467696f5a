# AUEB's run 1954: LM-Fuser with the MedCLIP reranker.
format: 1
extends: [1669-lm-fuser.yaml, parts/medclip.yaml]
submit: {captions: reranked}
