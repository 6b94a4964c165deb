# Meta-Baseline: the backbone of cifar-fs-baseline, then a short meta-training.
base: cifar-fs-baseline
method: {name: meta-baseline}
train: {steps: 100, lr: 0.0003, augment: {crop: 2, flip: true}, val_episodes: 200}
