# cifar-fs-protonet-best on FC100, for a third of the steps.
base: cifar-fs-protonet-best
data: {split: fc100}
pretrain: {steps: 5000, validate_every: 1000}
