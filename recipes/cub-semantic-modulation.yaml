# Semantic modulation on CUB's attributes. `metashot sweep` runs its ablation.
base: cub-zero-shot-protonet
features: {transforms: [l2, adapter]}
method: {name: semantic-modulation, normalize: true}
train: {lr: 0.0003}
sweep:
  space:
    method.ablation: {grid: [no-synthesis, no-alignment, no-weighting, full, random-vectors]}
  rungs: 1
