# Frontier (OLCF). From https://github.com/olcf/olcf-user-docs. A GPU is one GCD: half an MI250X.
name: frontier
requires_account: true
node: {gpus: 8, gpu: MI250X GCD, gpu_memory_gb: 64, vendor: amd, cores: 56, memory_gb: 500}
max_submitted: 100
queues:
  - {partition: batch, max_nodes: 91, max_time: 2h, whole_nodes: true}
  - {partition: batch, min_nodes: 92, max_nodes: 183, max_time: 6h, whole_nodes: true}
  - {partition: batch, min_nodes: 184, max_nodes: 9472, max_time: 12h, whole_nodes: true}
  - {partition: extended, max_nodes: 64, max_time: 24h, whole_nodes: true}
  - {partition: batch, qos: debug, debug: true, max_time: 2h, max_submitted: 1, chaining: false, whole_nodes: true}
sbatch:
  # rccl-net-plugin's settings need this.
  network: disable_rdzv_get
software:
  # The ROCm that OLCF recommends for PyTorch; the default is 6.2. The plugin must come after it.
  site_modules: [PrgEnv-gnu, miniforge3, rocm/7.1.1, craype-accel-amd-gfx90a, rccl-net-plugin]
  torch_builds: [rocm7.1, rocm*]
# Every rank then sees its own GCD as device 0.
gpu_option: gpus-per-task
srun: [--gpu-bind=closest]
env:
  NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3
  NCCL_NET_GDR_LEVEL: PHB
  NCCL_CROSS_NIC: 1
  FI_MR_CACHE_MONITOR: kdreg2
  MASTER_PORT: 3442
storage:
  root: $MEMBERWORK/$account/batchyard
  purged: [{path: $MEMBERWORK, days: 90}]
  node_local: [/tmp, /mnt/bb]
billing: {unit: node-hours, per_node_hour: 1}
