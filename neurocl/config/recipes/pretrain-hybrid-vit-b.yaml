# For GPUs and a store at 2 mm. Follows published settings; untried at that scale.
base: pretrain-masked-vit-b
task: {name: hybrid, reconstruction_weight: 5, contrastive_weight: 0.1, temperature: 0.5}
train: {epochs: 200, batch_size: 128, chunk_size: 16}
augment: {gamma: {probability: 1}, bias_field: {probability: 0.5}}
