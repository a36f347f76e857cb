# LUMI-G (CSC). From https://github.com/Lumi-supercomputer/lumi-userguide. A GPU is one GCD: half an MI250X.
name: lumi
requires_account: true
node: {gpus: 8, gpu: MI250X GCD, gpu_memory_gb: 64, vendor: amd, cores: 56, memory_gb: 480}
gpu_option: gpus-per-node
memory_per_gpu_gb: 60
queues:
  - {partition: standard-g, max_nodes: 1024, max_time: 48h, max_submitted: 210, whole_nodes: true}
  - {partition: small-g, max_nodes: 4, max_time: 72h, max_submitted: 210}
  - {partition: dev-g, debug: true, max_nodes: 8, max_time: 2h, max_node_hours: 16, max_submitted: 2}
  - {partition: dev-g, debug: true, max_nodes: 16, max_time: 1h, max_node_hours: 16, max_submitted: 2}
  - {partition: dev-g, debug: true, max_nodes: 32, max_time: 30m, max_node_hours: 16, max_submitted: 2}
# The seven cores nearest to each GCD.
whole_node_srun:
  - --cpu-bind=mask_cpu:fe000000000000,fe00000000000000,fe0000,fe000000,fe,fe00,fe00000000,fe0000000000
# Jobs on several nodes are reported to hang with libfabric's default monitor, and with NCCL_NET_GDR_LEVEL=PHB.
env:
  NCCL_SOCKET_IFNAME: hsn
  FI_MR_CACHE_MONITOR: userfaultfd
software:
  module_paths: [/appl/local/laifs/modules]
  site_modules: [cray-python, lumi-aif-singularity-bindings]
  container: {runtime: singularity}
storage:
  root: /scratch/$account/batchyard-$USER
  purged: [{path: /scratch/$account, days: 90}, {path: /flash/$account, days: 30}]
  node_local: [/tmp]
billing:
  unit: GPU-hours
  per_node_hour: 4
  shares: [gpus, cores, memory]
  round_up_to_gpus: true
  cores: 64
  memory_gb: 512
  balance_command: lumi-allocations
