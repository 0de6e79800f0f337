# Precision is not set here: it follows the run's model.dtype.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"
use_cpu: false
