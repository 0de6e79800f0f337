# FSDP2 over two nodes of eight GPUs. All nodes must see output_dir. On each, add:
#   --machine_rank N --main_process_ip ADDRESS_OF_NODE_0
# For more nodes, add --num_machines and --num_processes too. Precision follows the run's model.dtype.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false  # set model.gradient_checkpointing instead
