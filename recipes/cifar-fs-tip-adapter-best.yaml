# Tip-Adapter with DINOv2-small added to its cache, on CIFAR-FS. It uses the class names.
base: cifar-fs-tip-adapter-pretrained
backbone: {others: ["timm:vit_small_patch14_dinov2.lvd142m"]}
method: {alpha: 30, beta: 2.5}
