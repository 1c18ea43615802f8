# Synthetic. It has a job of every stage and kind, for an imported model and for a trained one.
version: 1
dataset: {folder: sites, source: [Home], preprocess: fundus}
backbones:
  - {name: tiny, label: imported, checkpoint: model.safetensors}
  - {name: tiny, label: trained}
algorithms: [source, steady, {name: t3a, grid: {bank_size: [2, 100]}}, {name: tent-clf, grid: {lr: [1e-2]}}, norm]
seeds: [0]
image_size: 16
train: {steps: 2, batch_size: 8}
streams: [shuffled, continual]
batch_sizes: [5]
upper_bound: {targets: [Cool], epochs: 1}
precision: float32
