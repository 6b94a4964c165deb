# cifar-fs-protonet-best on FC100: narrower, with stronger augmentation and no distillation.
base: cifar-fs-protonet-best
data: {split: fc100}
backbone: {width: 32}
pretrain:
  steps: 5000
  meta_batch: null
  images: null
  distillations: 0
  augment: {crop: 4, jitter: 0.4, rotate: 10, stretch: 0.15}
  validate_every: 1000
