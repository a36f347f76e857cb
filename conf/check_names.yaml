# The names of batchyard's own checks, which skip_checks takes. A test holds this list to the source.
[account, action, batch, best, budget, chaining, chat-template, command, container, cores, cores-per-gpu, data,
 data-files, deepspeed-config, disk-space, docker-gpus, end-token, gpus, idle-gpus, languages, launcher, length,
 local-cluster, local-nodes, lora-targets, managed-option, max-node-hours, max-nodes, max-time, memory, memory-request,
 metrics, min-nodes, model, no-gpus, offline, overlap, packages, parallelism, peft, positions, precision, primus,
 primus-options, purge, qlora-zero3, queue, queued-scripts, ranks-per-gpu, refused-option, repeats, root, sampling,
 schedule, secrets, server, shared-root, shell-syntax, shots, slurm, snapshot, software, staged, torch-build, tracker,
 variables, warmup, zero]
