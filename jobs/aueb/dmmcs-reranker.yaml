# AUEB's InstructBLIP with DMMCS and the MedCLIP reranker, from table 7.
format: 1
extends: [1463-dmmcs.yaml, parts/medclip.yaml]
submit: {captions: reranked}
