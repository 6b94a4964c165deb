# Not yet run: distilled RFS at the paper's scale, for a GPU. Give data.source.
base: mini-imagenet-meta-baseline-paper
features: {views: 5, augment: {crop: 8, flip: true}}
method: {name: rfs}
pretrain: {steps: 60000, images: 64, lr: 0.05, distillations: 1}
train: {steps: 0}
