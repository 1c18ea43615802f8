# The paper's Figure 4: the size of FunOTTA's ensemble, on glaucoma.
dataset: glaucoma
protocol: paper
backbones: [resnet50]
algorithms:
  - {name: funotta, grid: {members: [1, 2, 5, 10, 20]}}
seeds: [0, 1, 2, 3, 4]
source_val: false
