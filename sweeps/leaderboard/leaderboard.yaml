# The leaderboard's protocol. `tta-bench leaderboard` runs it with each task's dataset and every registered algorithm.
dataset: {name: dr, overlap: drop}
backbones:
  - resnet50
  - name: vit_small_patch14_dinov2.lvd142m
    label: dinov2-s
    train: {optimizer: adamw, lr: 3e-5, weight_decay: 0.05, warmup_steps: 50, layer_decay: 0.9}
algorithms: [source]
search: false
seeds: [0, 1, 2]
image_size: 224
train: {steps: 1000, batch_size: 64, optimizer: adam, lr: 1e-4, weight_decay: 1e-4, balance: true, validate_every: 100}
