omniglot:
  rows:
    best: {recipe: omniglot-protonet-best, settings: {data.source: $omniglot}}
cifar-fs:
  rows:
    best: {recipe: cifar-fs-protonet-best, settings: {data.source: $cifar-fs}}
