# For GPUs and a store at 2 mm. Follows published settings; untried at that scale.
# A sample is two global views and eight local ones.
task: {name: distillation, local_views: 8, local_patch: [48, 48, 48], prototypes: 16384}
model: {name: vit-base, patch_size: 16, positions: rotary, drop_path: 0.2}
train: {epochs: 200, batch_size: 128, chunk_size: 16}
optim: {name: adamw, lr: 5e-4, weight_decay: 0.04, clip_norm: 3, layer_decay: 0.9, schedule: cosine, warmup_epochs: 20}
augment: {preset: strong, cutout: {probability: 0}, sobel: {probability: 0}}
eval: {every_epochs: 5}
checkpoint: {milestone_epochs: 50}
