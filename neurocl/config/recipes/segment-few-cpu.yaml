# One or a few labelled scans. Add task.unlabelled=STORE, and model.init_from with a run of pretrain-masked-cpu.
task:
  name: segmentation
  patch: [32, 32, 32]
  margin: 4
  lesion_probability: 0.5
  mirror: true
  mixed_views: true
  carry_labels: true
model: {name: resunet, filters: 16, levels: 4, stem_stride: 1}
train: {steps: 800, batch_size: 1}
optim: {name: muon, lr: 1.5e-2, beta2: 0.95, weight_decay: 0.05, schedule: cosine, warmup_steps: 30, hold: 0.4}
augment:
  preset: "off"
  flip: {probability: 0.5}
  affine: {probability: 1, degrees: 12, shift_mm: 4, scale: 0.12}
  elastic: {probability: 0.8, displacement_mm: 8}
  bias_field: {probability: 0.5}
  gamma: {probability: 0.5}
  noise: {probability: 0.5, std: 0.1}
eval: {at_start: false, every_steps: 100000}
checkpoint: {milestone_epochs: null, every_minutes: 2}
budget: {margin: 10s}
