# Zero-shot CLIP on all ten classes of EuroSAT. It needs the extra `clip`.
data: {split: eurosat, size: 64}
backbone: {name: "clip:ViT-B-32.openai"}
method: {name: clip-zero-shot}
train: {steps: 0}
protocol: {ways: 10, shots: 16, queries: 100, episodes: 20}
