"""This process's place in the job: its sidecar, its device, the shared memory and its own collectives."""
