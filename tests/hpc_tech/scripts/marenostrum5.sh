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
# shellcheck source=/dev/null
[ ! -e sealed.sh ] || source ./sealed.sh
own_python_path=${PYTHONPATH-}
# shellcheck source=/dev/null
type module &>/dev/null || PATH="$PATH" source /etc/profile
module load intel || echo Going on without the module intel >&2
module load mkl || echo Going on without the module mkl >&2
module load impi || echo Going on without the module impi >&2
module load hdf5 || echo Going on without the module hdf5 >&2
module load sqlite3/3.45.2-gcc || echo Going on without the module sqlite3/3.45.2-gcc >&2
module load python/3.11.5-gcc || echo Going on without the module python/3.11.5-gcc >&2
module load singularity || echo Going on without the module singularity >&2
unset PYTHONHOME
export PYTHONPATH="$own_python_path"
export SRUN_CPUS_PER_TASK=20
export NCCL_SOCKET_IFNAME=ib0,ib1,ib2,ib3
export NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_4,mlx5_5
export NCCL_NVLS_ENABLE=0

# command
export SUBMITIT_EXECUTOR=slurm
exec PYTHON -u ROOT/code/HASH supervisor \
    srun --kill-on-bad-exit=1 --ntasks=32 --cpus-per-task=20 \
    PYTHON -u ROOT/code/HASH worker
