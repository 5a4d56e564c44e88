# A small ResNet on the plain synthetic cohort, for any launch file. `neurocl demo` adds keys, and a richer cohort.
data: {synthetic: true}
model: {name: resnet10, width: 16}
task: {temperature: 0.05}
train: {steps: 350, batch_size: 32}
optim: {name: adamw, lr: 8e-4, beta2: 0.95, weight_decay: 0.01, schedule: cosine, warmup_steps: 10}
# `prepare` has centred the heads, and a run this short has no time to spare for large shifts.
augment: {preset: mild, affine: {shift_mm: 3}}
eval: {every_steps: 50}
checkpoint: {milestone_epochs: null}
budget: {margin: 10s}
