# For GPUs and a store at 2 mm. A starting point: not tuned on a large cohort.
# On skull-stripped scans, add model.skip_background=true.
model: {name: vit-base, patch_size: 16}
train: {epochs: 100, batch_size: 128}
optim: {name: adamw, lr: 1e-4, weight_decay: 0.05, schedule: cosine, warmup_epochs: 10}
augment: {preset: strong, policy: chain}
