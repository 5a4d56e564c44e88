# The U-Net of segment-few-cpu, on whole scans of about 48 voxels a side. Under ten CPU-minutes.
task: {name: hybrid, cube: 4, mask_ratio: 0.6, temperature: 0.2, contrastive_weight: 1}
model: {name: resunet, filters: 16, levels: 4, stem_stride: 1}
train: {steps: 130, batch_size: 8}
optim: {name: muon, lr: 2.5e-3, beta2: 0.95, weight_decay: 0.2, schedule: cosine, warmup_steps: 10, hold: 0.4}
augment: {preset: mild}
eval: {at_start: false, every_steps: 65}
checkpoint: {milestone_epochs: null, every_minutes: 2}
budget: {margin: 10s}
