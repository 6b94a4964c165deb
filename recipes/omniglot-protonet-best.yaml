# The best four convolutions on Omniglot so far, scored 20-way.
data: {split: omniglot, size: 28}
backbone: {width: 32, growth: 2, poolings: 3, precision: mixed}
features: {turns: 8, upright: true}
method: {name: protonet, normalize: true, scale: 14}
train:
  steps: 7000
  meta_batch: 2
  ways: 80
  queries: 2
  lr: 0.006
  warmup: 0.03
  weight_decay: 0.05
  augment: {crop: 2, rotate: 12, stretch: 0.15, flip: classes}
  validate_every: 1750
  val_episodes: 600
protocol: {ways: 20, shots: [1, 5], queries: 5}
