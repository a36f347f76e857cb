#!/bin/bash

# Parameters
#SBATCH --account=test_project
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:4
#SBATCH --job-name=RUN
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=4
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log
#SBATCH --partition=boost_usr_prod
#SBATCH --qos=normal
#SBATCH --requeue
#SBATCH --signal=B:USR2@120
#SBATCH --time=120

# setup
# shellcheck source=/dev/null
[ ! -e sealed.sh ] || source ./sealed.sh
own_python_path=${PYTHONPATH-}
# shellcheck source=/dev/null
type module &>/dev/null || PATH="$PATH" source /etc/profile
module load python || echo Going on without the module python >&2
unset PYTHONHOME
export PYTHONPATH="$own_python_path"
export SRUN_CPUS_PER_TASK=8
export NCCL_SOCKET_IFNAME=ib
export NCCL_IB_HCA=mlx5
export NCCL_NET_GDR_LEVEL=PHB

# command
export SUBMITIT_EXECUTOR=slurm
exec PYTHON -u ROOT/code/HASH supervisor \
    srun --kill-on-bad-exit=1 --ntasks=32 --cpus-per-task=8 \
    PYTHON -u ROOT/code/HASH worker
