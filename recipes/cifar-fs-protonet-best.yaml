# The best four convolutions on CIFAR-FS's validation classes: a cosine head, one self-distillation
# and mirrored views.
data: {split: cifar-fs, size: 32}
backbone: {width: 48, growth: 2, average: true, precision: mixed, frozen: true}
features: {views: 2}
method: {name: protonet, normalize: true}
pretrain:
  steps: 2500
  meta_batch: 1
  images: 128
  head: cosine
  distillations: 1
  lr: 0.004
  warmup: 0.03
  weight_decay: 0.1
  augment: {crop: 3, flip: true, jitter: 0.3}
  validate_every: 2500
  val_episodes: 1000
train: {steps: 0}
protocol: {shots: [1, 5], episodes: 2000}
