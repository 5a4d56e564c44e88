# Under ten CPU-minutes on a store made with --spacing 4 --shape 48 56 48.
model: {name: resnet10, width: 16, stem: light, regions: 6}
# A hundred subjects can be told apart along a few axes; a low temperature keeps the others in use.
task: {temperature: 0.03}
train: {steps: 700, batch_size: 32}
# The stem learns slowly, which preserves the fine texture that its regional features carry.
optim: {name: adamw, lr: 2e-3, beta2: 0.95, weight_decay: 0.05, layer_decay: 0.65, schedule: cosine, warmup_steps: 20}
augment: {preset: mild}
eval: {every_steps: 200}
checkpoint: {milestone_epochs: null, every_minutes: 2}
budget: {margin: 10s}
