# A first run on real images: BloodMNIST under four corruptions. It downloads 35 MB into the data directory.
dataset:
  name: bloodmnist
  download: true
  overlap: drop
  corruptions: {names: [gaussian_noise, defocus_blur, contrast, jpeg_compression], severities: [3], clean: true}
backbones: [tiny]
algorithms: [source, norm, tent, t3a, funotta, lame, steady]
search: false
seeds: [0, 1, 2]
image_size: 32
target_images: 1000
train: {lr: 3e-3, validate_every: 250}
