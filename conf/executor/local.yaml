# Processes on this machine.
kind: local
