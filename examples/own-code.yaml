# The demo's job with the step, the loss and the reward of my_lab.py. Run it from this folder.
extends: demo
metrics: [my_lab:same_side]
steps:
  tagger: {loss: my_lab:focal}
  mixer:
    use: train_mixer
    model: captioner
    features: vision
    reward: {rouge1: 1, my_lab:same_side: 0.5}
    explore: {max_tokens: 30}
    train: {epochs: 1}
  captions: {model: mixer}
  short: {use: my_lab:FirstWords, drafts: captions, words: 20}
