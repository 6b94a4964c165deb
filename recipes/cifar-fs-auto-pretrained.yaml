# The head `auto` on frozen DINOv2-base, on CIFAR-FS. It uses no class names.
data: {split: cifar-fs, size: 32}
backbone: {name: "timm:vit_base_patch14_dinov2.lvd142m", frozen: true}
method: {name: auto}
train: {steps: 0}
protocol: {shots: [1, 5], episodes: 2000}
