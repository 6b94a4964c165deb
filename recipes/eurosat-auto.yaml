# The default model of `predict` on EuroSAT: a ridge head on four layers of DINOv2-small.
base: eurosat-protonet
backbone: {name: "timm:vit_small_patch14_dinov2.lvd142m"}
features: {layers: [6, 9, 12]}
method: {name: auto}
