# AUEB's run 1724: InstructBLIP with the MedCLIP reranker.
format: 1
extends: [1403-instructblip.yaml, parts/medclip.yaml]
