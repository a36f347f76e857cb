# MareNostrum 5 ACC (BSC). From https://www.bsc.es/supportkc/docs/MareNostrum5/intro/ and users' reports.
name: marenostrum5
requires_account: true
node: {gpus: 4, gpu: H100 64 GB, gpu_memory_gb: 64, cores: 80, memory_gb: 512}
cores_per_gpu: 20
min_cores_per_gpu: 20
queues:
  - {partition: acc, qos: acc_ehpc, max_nodes: 100, max_time: 72h, max_submitted: 366}
  - {partition: acc, qos: acc_debug, debug: true, max_nodes: 8, max_time: 2h, max_submitted: 1}
  # For prepare.ahead.
  - {partition: gpp, qos: gp_ehpc, node: {cores: 112}, max_nodes: 800, max_time: 72h, per_node_hour: 112}
refuses:
  - {option: mem, reason: memory follows the cores}
  - {option: mem-per-cpu, reason: memory follows the cores, unconfirmed: true}
  - {option: mem-per-gpu, reason: memory follows the cores, unconfirmed: true}
software:
  # Python's module needs the first four. SQLite is apart from it, and eurohpc-llm-bench loads it too.
  site_modules: [intel, mkl, impi, hdf5, sqlite3/3.45.2-gcc, python/3.11.5-gcc, singularity]
  # Its driver is not known, and CUDA 12 runs on the most.
  torch_builds: [cu126, cu*]
  container: {runtime: singularity}
# NCCL takes InfiniBand by itself. With NCCL_NET=IB it would not start in an image that lacks rdma-core.
env:
  NCCL_SOCKET_IFNAME: ib0,ib1,ib2,ib3
  NCCL_IB_HCA: mlx5_0,mlx5_1,mlx5_4,mlx5_5
  NCCL_NVLS_ENABLE: 0
storage:
  root: /gpfs/projects/$account/batchyard-$USER
  node_local: [/tmp, /scratch/tmp]
billing: {unit: core-hours, per_node_hour: 80, shares: [gpus, cores], balance_command: bsc_acct}
