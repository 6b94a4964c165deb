# The best four convolutions on CIFAR-FS so far: a cosine head, and mirrored views.
data: {split: cifar-fs, size: 32}
backbone: {width: 32, growth: 2, average: true, precision: mixed, frozen: true}
features: {views: 2}
method: {name: protonet, normalize: true}
pretrain:
  steps: 15000
  head: cosine
  lr: 0.004
  warmup: 0.03
  weight_decay: 0.1
  augment: {crop: 4, flip: true, jitter: 0.4, rotate: 10, stretch: 0.15}
  validate_every: 2500
  val_episodes: 1000
train: {steps: 0}
protocol: {shots: [1, 5], episodes: 2000}
