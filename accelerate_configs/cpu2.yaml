# Two DDP ranks, for a machine with no GPU. Accelerate's MULTI_CPU would start only one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
