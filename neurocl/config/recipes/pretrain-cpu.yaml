# Ten CPU-minutes on a store made with --spacing 4 --shape 48 56 48.
model: {name: resnet10, width: 16}
train: {steps: 600, batch_size: 32}
optim: {name: adamw, lr: 2e-3, weight_decay: 0.01, schedule: cosine, warmup_steps: 20}
augment: {preset: mild}
eval: {every_steps: 200}
checkpoint: {milestone_epochs: null, every_minutes: 2}
budget: {margin: 10s}
