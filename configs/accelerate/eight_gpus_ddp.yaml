# A whole model on each GPU: for small models, or LoRA. Precision follows the run's model.dtype.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
