# Modules that stored specs of format 1 name, and where their functions are now.
batchyard.launch.shell_action: batchyard.launch.shell.action
batchyard.training.fit: batchyard.training.memory_checks
