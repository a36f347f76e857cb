name: command
run: batchyard.launch.shell_action:run
checks: [batchyard.launch.shell_action:check]
