# CoOp on EuroSAT at 16 shots, with the paper's settings. An episode takes minutes on a CPU.
base: eurosat-clip-zero-shot
method: {name: coop}
protocol: {episodes: 3}
report: false
