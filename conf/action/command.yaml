name: command
run: batchyard.launch.shell.action:run
settings:
  command: batchyard.launch.shell.settings:CommandSpec
checks: [batchyard.launch.shell.action:check]
