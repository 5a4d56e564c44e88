# SAM ViT-B with LoRA at its own 1024 pixels, for GPUs. On a CPU add model.image_size=128.
task: {name: promptable, iou_loss: all, validation_scans: 16}
model: {name: facebook/sam-vit-base}
train: {steps: 5000, batch_size: 16, chunk_size: 2}
optim: {name: adamw, lr: 2e-4, weight_decay: 0.1, schedule: cosine, warmup_steps: 100}
eval: {every_steps: 500}
checkpoint: {milestone_epochs: null}
