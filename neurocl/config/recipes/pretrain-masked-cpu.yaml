# The U-Net of segment-few-cpu, on crops of scans of any size. Under ten CPU-minutes.
task: {name: masked, patch: [32, 32, 32], cube: 4, mask_ratio: 0.6}
model: {name: resunet, filters: 16, levels: 4, stem_stride: 1}
train: {steps: 1600, batch_size: 2}
optim: {name: muon, lr: 2.5e-3, beta2: 0.95, weight_decay: 0.2, schedule: cosine, warmup_steps: 30, hold: 0.4}
augment:
  preset: "off"
  flip: {probability: 0.5}
  affine: {probability: 1, degrees: 12, shift_mm: 4, scale: 0.12}
eval: {at_start: false, every_steps: 800}
checkpoint: {milestone_epochs: null, every_minutes: 2}
budget: {margin: 10s}
