# The blocks of cifar-fs-baseline's backbone, weighted on each support set.
base: cifar-fs-baseline
features: {layers: [2, 3]}
method: {name: aggregate}
