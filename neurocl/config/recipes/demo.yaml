# A small ResNet on the synthetic cohort, in about two minutes on two cores.
data: {synthetic: true}
model: {name: resnet10, width: 16}
train: {steps: 200, batch_size: 32}
optim: {name: adamw, lr: 2e-3, weight_decay: 0.01, schedule: cosine, warmup_steps: 10}
augment: {preset: mild}
eval: {every_steps: 50}
checkpoint: {milestone_epochs: null}
budget: {margin: 10s}
