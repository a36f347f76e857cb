#!/bin/bash

# Parameters
#SBATCH --account=test_project
#SBATCH --cpus-per-task=7
#SBATCH --gpus-per-task=1
#SBATCH --job-name=RUN
#SBATCH --network=disable_rdzv_get
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log
#SBATCH --partition=batch
#SBATCH --requeue
#SBATCH --signal=B:USR2@120
#SBATCH --time=120

# setup
# shellcheck source=/dev/null
[ ! -e sealed.sh ] || source ./sealed.sh
own_python_path=${PYTHONPATH-}
# shellcheck source=/dev/null
type module &>/dev/null || PATH="$PATH" source /etc/profile
module load PrgEnv-gnu || echo Going on without the module PrgEnv-gnu >&2
module load miniforge3 || echo Going on without the module miniforge3 >&2
module load rocm/7.1.1 || echo Going on without the module rocm/7.1.1 >&2
module load craype-accel-amd-gfx90a || echo Going on without the module craype-accel-amd-gfx90a >&2
module load rccl-net-plugin || echo Going on without the module rccl-net-plugin >&2
unset PYTHONHOME
export PYTHONPATH="$own_python_path"
export SRUN_CPUS_PER_TASK=7
export NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3
export NCCL_NET_GDR_LEVEL=PHB
export NCCL_CROSS_NIC=1
export FI_MR_CACHE_MONITOR=kdreg2
export MASTER_PORT=3442

# command
export SUBMITIT_EXECUTOR=slurm
exec PYTHON -u ROOT/code/HASH supervisor \
    srun --kill-on-bad-exit=1 --ntasks=64 --cpus-per-task=7 --gpus-per-task=1 --gpu-bind=closest \
    PYTHON -u ROOT/code/HASH worker
