# Tip-Adapter on CLIP ViT-B/32, on CIFAR-FS. It uses the class names.
base: cifar-fs-auto-pretrained
backbone: {name: "clip:ViT-B-32.openai"}
method: {name: tip-adapter}
