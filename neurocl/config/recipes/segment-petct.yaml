# Lesions in PET/CT, for GPUs and a store made with --spacing 2 --crop-to ct. Not tuned on a large cohort.
task: {name: segmentation, patch: [192, 192, 192], loss: dice}
model: {name: segresnet, filters: 16, levels: 4}
train: {epochs: 500, batch_size: 4, chunk_size: 1}
optim: {name: adamw, lr: 2e-4, weight_decay: 1e-5, schedule: cosine}
augment:
  preset: "off"
  affine: {probability: 0.5, degrees: 12, shift_mm: 20, scale: 0.1}
eval: {at_start: false, every_epochs: 10}
checkpoint: {milestone_epochs: null}
