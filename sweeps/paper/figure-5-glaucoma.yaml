# The paper's Figure 5: FunOTTA's two filters, on glaucoma.
dataset: glaucoma
protocol: paper
backbones: [resnet50]
algorithms:
  - funotta
  - {name: funotta, label: FunOTTA with the entropy filter, settings: {filter: entropy}}
seeds: [0, 1, 2, 3, 4]
source_val: false
