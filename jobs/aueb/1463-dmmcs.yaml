# AUEB's run 1463: InstructBLIP with DMMCS.
format: 1
extends: [1403-instructblip.yaml, parts/dmmcs.yaml]
