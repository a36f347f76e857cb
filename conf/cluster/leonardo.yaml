# Leonardo Booster (CINECA). From https://docs.hpc.cineca.it/hpc/leonardo.html and users' reports.
name: leonardo
requires_account: true
node: {gpus: 4, gpu: A100 64 GB, gpu_memory_gb: 64, cores: 32, memory_gb: 482}
queues:
  - {partition: boost_usr_prod, qos: normal, max_nodes: 64, max_time: 24h}
  - {partition: boost_usr_prod, qos: boost_qos_bprod, min_nodes: 65, max_nodes: 256, max_time: 24h, whole_nodes: true}
  - {partition: boost_usr_prod, qos: boost_qos_lprod, max_nodes: 8, max_time: 4d}
  # The documentation of 2025 says 2 nodes; users report 8.
  - partition: boost_usr_prod
    qos: boost_qos_dbg
    debug: true
    max_nodes: 2
    max_time: 30m
    max_submitted: 2
    unconfirmed: [max_nodes]
  # For prepare.ahead. Its four cores have two threads each, which Slurm counts.
  - {partition: lrd_all_serial, node: {cores: 8, memory_gb: 30}, max_nodes: 1, max_time: 4h, per_node_hour: 8}
refuses:
  - {option: gres, containing: tmpfs, reason: Booster nodes have no local disk}
software:
  site_modules: [python]
  # Users report driver 535, which runs no build for CUDA 13.
  torch_builds: [cu126, cu12*]
  container: {runtime: singularity}
env:
  NCCL_SOCKET_IFNAME: ib
  NCCL_IB_HCA: mlx5
  NCCL_NET_GDR_LEVEL: PHB
storage:
  root: $WORK/batchyard-$USER
  purged: [{path: $CINECA_SCRATCH, days: 40}]
  node_local: [/tmp]
billing: {unit: core-hours, per_node_hour: 32, shares: [gpus, cores, memory], balance_command: saldo -b}
