# Not yet run: distilled RFS on tieredImageNet, for a GPU. Give data.source.
base: mini-imagenet-rfs-paper
data: {split: tiered-imagenet}
pretrain: {steps: 420000}
