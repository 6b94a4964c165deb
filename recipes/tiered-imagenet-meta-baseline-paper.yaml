# Not yet run: Meta-Baseline on tieredImageNet, for a GPU. Give data.source.
base: mini-imagenet-meta-baseline-paper
data: {split: tiered-imagenet}
pretrain: {steps: 100000, meta_batch: 4}
