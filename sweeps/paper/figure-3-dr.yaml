# The paper's Figure 3: FunOTTA's gain over its settings, on diabetic retinopathy.
dataset: dr
protocol: paper
backbones: [resnet18, resnet50]
algorithms:
  - {name: funotta, grid: {bank_size: [20, 50, 100], neighbours: [1, 2, 4, 8]}}
seeds: [0, 1, 2, 3, 4]
source_val: false
