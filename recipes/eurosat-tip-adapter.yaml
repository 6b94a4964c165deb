# Tip-Adapter on EuroSAT at 16 shots, with the paper's settings.
base: eurosat-clip-zero-shot
method: {name: tip-adapter}
