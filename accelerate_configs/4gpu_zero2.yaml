# Four GPUs with sharded optimizer state and gradients.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 4
use_cpu: false
deepspeed_config:
  deepspeed_config_file: ds_configs/zero2.json
  deepspeed_multinode_launcher: standard
  zero3_init_flag: false
