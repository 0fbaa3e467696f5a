# AUEB's explanations: GPT-4o draws a box for each term of InstructBLIP's captions. The test images and their
# captions go to the endpoint, so name one that may see them. The paper's is https://api.openai.com/v1.
format: 1
extends: 1403-instructblip.yaml
steps:
  large: {use: decode, size: 768, shape: pad}
  boxes:
    use: explain_vlm
    images: large
    captions: captions
    endpoint: {url: "http://127.0.0.1:8000/v1", model: gpt-4o}
    sample: true
    temperature: 0.2
    top_p: 0.95
