# The default model of `predict` on EuroSAT: layers of DINOv2-small, and a ResNet-18.
base: eurosat-protonet
backbone: {name: "timm:vit_small_patch14_dinov2.lvd142m", others: ["timm:resnet18.a1_in1k"]}
features: {layers: [6, 9, 12]}
method: {name: auto}
