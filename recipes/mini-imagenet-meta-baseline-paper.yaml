# Not yet run: Meta-Baseline at the paper's scale, for a GPU. Give data.source.
data: {split: mini-imagenet, size: 84}
backbone: {name: resnet12, precision: mixed}
method: {name: meta-baseline}
pretrain:
  steps: 30000 # 100 epochs
  meta_batch: 1
  images: 128
  label_smoothing: 0
  optimizer: sgd
  lr: 0.1
  weight_decay: 0.0005
  augment: &augment {crop: 8, flip: true, jitter: 0.4}
train:
  steps: 4000
  optimizer: sgd
  lr: 0.001
  schedule: constant
  weight_decay: 0.0005
  augment: *augment
  validate_every: 200
protocol: {shots: [1, 5], episodes: 10000}
