# Baseline++: the same with cosine heads.
base: cifar-fs-baseline
method: {name: baseline++}
