# For GPUs and a z-scored store at 1 mm. Follows published settings; untried at that scale.
task: {name: masked, patch: [160, 160, 160], cube: 16, mask_ratio: 0.75}
model: {name: resunet, filters: 32, levels: 6, blocks: [1, 3, 4, 6]}
train: {steps: 250000, batch_size: 8, chunk_size: 1}
optim: {name: sgd, lr: 1e-2, momentum: 0.99, weight_decay: 3e-5, clip_norm: 12, schedule: cosine, warmup_steps: 1000}
augment:
  preset: "off"
  flip: {probability: 0.5}
  affine: {probability: 0.2, degrees: 30, shift_mm: 0, scale: 0.25}
eval: {every_steps: 5000}
checkpoint: {milestone_epochs: null}
