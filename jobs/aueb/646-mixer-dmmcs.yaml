# AUEB's run 646: Mixer with DMMCS.
format: 1
extends: [1960-mixer.yaml, parts/dmmcs.yaml]
