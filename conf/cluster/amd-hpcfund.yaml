# The AMD HPC Fund (AUP AI & HPC) cluster. From https://github.com/AMDResearch/hpcfund.
# Each partition has its own GPUs; cluster.partition picks them. Nodes are exclusive, so no GPUs are requested.
name: amd-hpcfund
gpu_option: none
internet: true
software:
  site_modules: [rocm]
  torch_builds: [rocm7.2, rocm*]
queues:
  - partition: mi2104x
    node: {gpus: 4, gpu: MI210, gpu_memory_gb: 64, vendor: amd, cores: 128, memory_gb: 512}
    max_nodes: 16
    max_time: 24h
    per_node_hour: 0.4
    whole_nodes: true
  - partition: mi2101x
    node: {gpus: 1, gpu: MI210, gpu_memory_gb: 64, vendor: amd, cores: 16, memory_gb: 64}
    max_nodes: 1
    max_time: 12h
    per_node_hour: 0.1
    whole_nodes: true
  - partition: mi2508x
    node: {gpus: 8, gpu: MI250 GCD, gpu_memory_gb: 64, vendor: amd, cores: 128, memory_gb: 1536}
    max_nodes: 10
    max_time: 12h
    per_node_hour: 0.8
    whole_nodes: true
  - partition: mi3001x
    node: {gpus: 1, gpu: MI300X, gpu_memory_gb: 192, vendor: amd, cores: 16, memory_gb: 238}
    max_nodes: 1
    max_time: 4h
    per_node_hour: 0.125
    whole_nodes: true
  - partition: mi3008x
    node: {gpus: 8, gpu: MI300X, gpu_memory_gb: 192, vendor: amd, cores: 192, memory_gb: 2304}
    max_nodes: 1
    max_time: 12h
    per_node_hour: 1.0
    whole_nodes: true
  - partition: mi3258x
    node: {gpus: 8, gpu: MI325X, gpu_memory_gb: 256, vendor: amd, cores: 256, memory_gb: 3072}
    max_nodes: 1
    max_time: 12h
    per_node_hour: 1.2
    whole_nodes: true
  - partition: mi3501x
    node: {gpus: 1, gpu: MI350X, gpu_memory_gb: 288, vendor: amd, cores: 16, memory_gb: 334}
    max_nodes: 1
    max_time: 4h
    per_node_hour: 0.175
    whole_nodes: true
  - partition: mi3508x
    node: {gpus: 8, gpu: MI350X, gpu_memory_gb: 288, vendor: amd, cores: 256, memory_gb: 3072}
    max_nodes: 4
    max_time: 12h
    per_node_hour: 1.4
    whole_nodes: true
    # This partition has RoCE; the others have InfiniBand.
    env:
      NCCL_IB_HCA: bnxt_re0,bnxt_re1,bnxt_re2,bnxt_re3,bnxt_re4,bnxt_re5,bnxt_re6,bnxt_re7
      NCCL_IB_GID_INDEX: 3
      NCCL_NET_GDR_LEVEL: 5
      NCCL_SOCKET_IFNAME: eth0
  # Its present charge is not published; earlier tables give it that of mi2101x.
  - partition: devel
    node: {gpus: 1, gpu: MI210, gpu_memory_gb: 64, vendor: amd}
    max_nodes: 1
    max_time: 30m
    per_node_hour: 0.1
    whole_nodes: true
    debug: true
refuses:
  - {option: mem, reason: its nodes advertise 1 MB of memory}
  - {option: gres, reason: its examples request no GPUs, unconfirmed: true}
storage:
  root: $WORK/batchyard
  node_local: [/tmp]
billing: {unit: node-hours}
