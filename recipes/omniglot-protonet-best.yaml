# The best four convolutions on Omniglot so far, scored 20-way.
data: {split: omniglot, size: 28}
backbone: {width: 40, growth: 1.6, poolings: 3, precision: mixed}
features:
  views: 4
  augment: {crop: 1, rotate: 6, stretch: 0.08}
method: {name: protonet, normalize: true, scale: 14}
train:
  steps: 7000
  meta_batch: 2
  ways: 60
  queries: 2
  lr: 0.005
  warmup: 0.03
  weight_decay: 0.05
  augment: {crop: 2, rotate: 12, stretch: 0.15}
  validate_every: 3500
  val_episodes: 300
protocol: {ways: 20, shots: [1, 5], queries: 5}
