# For GPUs and a store at 2 mm. A starting point: not tuned on a large cohort.
model: {name: resnet18}
train: {epochs: 100, batch_size: 64}
optim: {name: adam, lr: 1e-4, schedule: cosine, warmup_epochs: 10}
augment: {preset: strong, policy: chain}
