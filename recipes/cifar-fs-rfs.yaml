# RFS: one generation of self-distillation, then logistic regression.
base: cifar-fs-baseline
method: {name: rfs}
pretrain: {distillations: 1}
