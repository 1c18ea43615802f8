# Fetal ultrasound planes, from the Aloka to the Voluson E6.
dataset: fetal8
protocol: paper
backbones: [resnet50]
algorithms: [source, tent-clf, pl-clf, shot-clf, t3a, tast, unidg, deyo-clf, tnn, eata-clf, sar-clf, funotta]
seeds: [0, 1, 2, 3, 4]
