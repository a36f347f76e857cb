name: command
run: batchyard.launch.shell.action:run
settings:
  command: batchyard.launch.shell.settings:CommandSpec
checks: [batchyard.launch.shell.action:check]
# What a line leaves is known only once it has run.
leaves: [model, data]
data_file: data.jsonl
