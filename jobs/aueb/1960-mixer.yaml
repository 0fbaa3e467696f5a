# AUEB's run 1960: Mixer, from InstructBLIP's published weights. Its three epochs take alpha to 0.15.
format: 1
extends: 1403-instructblip.yaml
steps:
  # The size that the similarity metric takes.
  large: {use: decode, size: 480}
  captioner:
    use: train_mixer
    features: vision
    recipe: aueb
    alpha: 0.15
    cut_penalty: 0
    explore: {top_p: 0.95, temperature: 0.6, min_tokens: 5, max_tokens: 60}
    # The flat mean of the six official metrics. UMLS F1 needs your own MedCAT pack.
    reward: {rouge1: &sixth 0.16667, bertscore: *sixth, bleurt: *sixth, similarity: *sixth, umls_f1: *sixth, alignscore: *sixth}
    reward_images: large
    metric_models: {umls_f1: ./umls_self_train_model_pt2ch_3760d588371755d0.zip}
    train: {epochs: 3, batch_size: 8, learning_rate: 5e-6, clip: 1}
  captions: {beams: 4}
