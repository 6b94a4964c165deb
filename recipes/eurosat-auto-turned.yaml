# eurosat-auto on DINO, and averaged over quarter turns, since land seen from above has no top.
base: eurosat-auto
backbone: {name: "timm:vit_small_patch16_224.dino"}
features: {turns: 4}
