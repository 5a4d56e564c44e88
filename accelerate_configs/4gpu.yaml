# Four GPUs with DDP. With no GPU, four gloo ranks on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
use_cpu: false
