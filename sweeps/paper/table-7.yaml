# The paper's Table 7: diabetic retinopathy under label shift.
dataset: dr-ls
protocol: paper
backbones: [resnet18, resnet50]
algorithms: [source, tent-clf, pl-clf, shot-clf, t3a, tast, unidg, deyo-clf, tnn, eata-clf, sar-clf, funotta]
seeds: [0, 1, 2, 3, 4]
upper_bound: true
