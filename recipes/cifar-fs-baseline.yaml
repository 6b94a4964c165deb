# Baseline on a Conv4 that is pre-trained on CIFAR-FS for about a minute.
base: cifar-fs-tim
method: {name: baseline}
protocol: {shots: 5}
