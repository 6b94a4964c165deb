# eurosat-auto with the features of DINO added.
base: eurosat-auto
backbone: {others: ["timm:vit_small_patch16_224.dino", "timm:resnet18.a1_in1k"]}
