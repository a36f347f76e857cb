name: dlrm
run: batchyard.training.dlrm.action:train
settings:
  dlrm: batchyard.training.dlrm.settings:DlrmSpec
checks: [batchyard.training.dlrm.checks:check]
locate: batchyard.training.dlrm.checks:locate
uses: [dlrm]
leaves: []
extras: [dlrm]
table:
  title: DLRM
  columns: {records_per_second: records/s}
  plots: [{y: records_per_second, title: Speed}]
