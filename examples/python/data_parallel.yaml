# To see a recovery, add: --inject crash:trainers/1@50
driver: data_parallel.py:main
workers:
  - {name: trainers, slots: 2}
steps: 100
