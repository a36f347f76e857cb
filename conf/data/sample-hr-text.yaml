task: text
path: sample:hr-text
