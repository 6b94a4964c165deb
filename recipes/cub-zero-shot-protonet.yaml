# Zero-shot prototypes from CUB's attributes. Give data.source and semantics.source.
data: {split: cub, size: 128}
backbone: {name: "timm:resnet18.a1_in1k", frozen: true, input_size: 128}
features: {transforms: [l2]}
semantics: {source: class_attributes.csv}
method: {name: zero-shot-protonet}
train: {steps: 300, ways: 20, queries: 5, lr: 0.003, val_episodes: 300}
