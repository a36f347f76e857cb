name: local
scheduler: local
internet: true
