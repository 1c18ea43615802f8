# Other orders and batch sizes, with the leaderboard's source models. `tta-bench leaderboard --study streams` runs it.
dataset: {name: dr, overlap: drop}
backbones: [resnet50]
algorithms: [source, norm, tent, t3a, funotta, lame, rotta, steady]
search: false
streams: [shuffled, correlated, sorted, prevalence, mixed, continual]
batch_sizes: [32, 1]
seeds: [0, 1, 2]
image_size: 224
train: {steps: 1000, batch_size: 64, optimizer: adam, lr: 1e-4, weight_decay: 1e-4, balance: true, validate_every: 100}
