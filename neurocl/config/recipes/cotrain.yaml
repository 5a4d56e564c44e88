# Two members in place of one small ResNet: two CPU-minutes on 100 scans at 4 mm. task.target names the classes.
task: {name: cotraining, members: 2, agreement_warmup_epochs: 10}
model: {name: resnet10, width: 16}
train: {epochs: 20, batch_size: 16}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.05, schedule: cosine, warmup_epochs: 2}
augment: {preset: mild}
checkpoint: {milestone_epochs: null}
budget: {margin: 10s}
