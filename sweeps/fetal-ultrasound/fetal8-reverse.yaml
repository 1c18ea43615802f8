# Fetal ultrasound planes, from the Voluson E6 to the Aloka.
dataset: fetal8-reverse
protocol: paper
backbones: [resnet50]
algorithms: [source, tent-clf, pl-clf, shot-clf, t3a, tast, unidg, deyo-clf, tnn, eata-clf, sar-clf, funotta]
seeds: [0, 1, 2, 3, 4]
