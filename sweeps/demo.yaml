# Synthetic: the paper's eleven methods, and norm, tent and steady, on drawn images. It needs no dataset and no download.
dataset: demo
backbones: [tiny]
algorithms:
  [source, tent-clf, pl-clf, shot-clf, t3a, tast, unidg, deyo-clf, tnn, eata-clf, sar-clf, funotta, norm, tent, steady]
seeds: [0, 1, 2]
image_size: 64
train: {steps: 400, batch_size: 32, lr: 3e-3}
search: false # each method runs at its default; --set search=true adds the grids, for the other selection rules
resources: {threads: 1} # the model is so small that seeds train faster side by side than in turn on every core
