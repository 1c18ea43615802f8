# The paper's Table 5: FunOTTA's losses, on diabetic retinopathy.
dataset: dr
protocol: paper
backbones: [resnet50]
algorithms:
  - {name: funotta, label: FunOTTA without CCL and DAL, settings: {contrastive_weight: 0, alignment_weight: 0}}
  - {name: funotta, label: FunOTTA without DAL, settings: {alignment_weight: 0}}
  - {name: funotta, label: FunOTTA without CCL, settings: {contrastive_weight: 0}}
  - funotta
seeds: [0, 1, 2, 3, 4]
