name: ring
driver: build/ring  # Also its workers, since they name no program of their own.
workers:
  - {name: ring, slots: 4}
steps: 4
arguments:
  stuck_rank: -1  # A rank that hangs, once.
