#!/bin/bash

# Parameters
#SBATCH --account=test_project
#SBATCH --cpus-per-task=20
#SBATCH --gres=gpu:4
#SBATCH --job-name=RUN
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=4
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log
#SBATCH --partition=acc
#SBATCH --qos=acc_ehpc
#SBATCH --requeue
#SBATCH --signal=B:USR2@120
#SBATCH --time=120

# setup
export SRUN_CPUS_PER_TASK=20
export NCCL_NET=IB
export NCCL_SOCKET_IFNAME=ib0,ib1,ib2,ib3
export NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_4,mlx5_5
export NCCL_NVLS_ENABLE=0

# command
export SUBMITIT_EXECUTOR=slurm
exec PYTHON -u ROOT/code/HASH supervisor \
    srun --kill-on-bad-exit=1 --ntasks=32 --cpus-per-task=20 \
    PYTHON -u ROOT/code/HASH worker
