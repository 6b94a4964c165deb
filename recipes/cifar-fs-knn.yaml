# Nearest neighbours on the features of cifar-fs-baseline.
base: cifar-fs-baseline
method: {name: knn}
