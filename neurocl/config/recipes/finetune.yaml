# Classes or values from task.target. The architecture comes from model.init_from, so none is set here.
# From scratch on a CPU, add model.name=resnet10 model.width=16.
task: {name: supervised}
train: {epochs: 30, batch_size: 16}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.05, schedule: cosine, warmup_epochs: 2}
augment: {preset: mild}
checkpoint: {milestone_epochs: null}
budget: {margin: 10s}
