# DS4DH's alignment model. To learn from drafts that the captioner did not train on, add `--set aligner.held_out=true`.
format: 1
extends: instructblip.yaml
steps:
  aligner:
    use: train_aligner
    drafts: captions
    model: GanjinZero/biobart-v2-large
    train: {epochs: 20, learning_rate: 3e-5, patience: null, keep: last}
  aligned: {use: rewrite, model: aligner, drafts: captions, beams: 3, repetition_penalty: 1.5}
