# Two nodes of four GPUs. Launch on each with --machine_rank N --main_process_ip <node 0>; add train.zero=zero2 for ZeRO.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
use_cpu: false
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
