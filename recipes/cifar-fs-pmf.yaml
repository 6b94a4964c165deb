# P>M>F on a Conv4: pre-train, meta-train, and fine-tune on each support set.
base: cifar-fs-meta-baseline
method: {name: pmf, steps: 10}
train: {val_episodes: 50, validate_every: 100}
protocol: {episodes: 200}
