# Fine-tuning the last block of cifar-fs-baseline's backbone on each support set.
base: cifar-fs-baseline
method: {name: finetune, layers: 1, steps: 10, lr: 0.001}
protocol: {episodes: 200}
