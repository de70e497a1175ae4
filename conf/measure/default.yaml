timing: true
