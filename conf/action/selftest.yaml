# The short job of the doctor command.
name: selftest
run: batchyard.launch.selftest:run
checks: [batchyard.launch.doctor:check_selftest]
reads: [model]
uses: []
leaves: []
