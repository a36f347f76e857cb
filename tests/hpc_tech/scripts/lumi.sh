#!/bin/bash

# Parameters
#SBATCH --account=test_project
#SBATCH --cpus-per-task=7
#SBATCH --gpus-per-node=8
#SBATCH --job-name=RUN
#SBATCH --mem=480G
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --open-mode=append
#SBATCH --output=slurm-%j.log
#SBATCH --partition=standard-g
#SBATCH --requeue
#SBATCH --signal=B:USR2@120
#SBATCH --time=120

# setup
# shellcheck source=/dev/null
[ ! -e sealed.sh ] || source ./sealed.sh
own_python_path=${PYTHONPATH-}
# shellcheck source=/dev/null
type module &>/dev/null || PATH="$PATH" source /etc/profile
module use /appl/local/laifs/modules
module load cray-python || echo Going on without the module cray-python >&2
module load lumi-aif-singularity-bindings || echo Going on without the module lumi-aif-singularity-bindings >&2
unset PYTHONHOME
export PYTHONPATH="$own_python_path"
export SRUN_CPUS_PER_TASK=7
export NCCL_SOCKET_IFNAME=hsn
export FI_MR_CACHE_MONITOR=userfaultfd

# command
export SUBMITIT_EXECUTOR=slurm
exec PYTHON -u ROOT/code/HASH supervisor \
    srun --kill-on-bad-exit=1 --ntasks=64 --cpu-bind=mask_cpu:fe000000000000,fe00000000000000,fe0000,fe000000,fe,fe00,fe00000000,fe0000000000 --cpus-per-task=7 \
    PYTHON -u ROOT/code/HASH worker
