"""Deterministic fault simulation. A seed selects a fabric, up to three SMs, and a schedule of faults and operations.

python -m tests.support.faults 0 10000              # run those seeds, and print the failures
python -m tests.support.faults 1234                 # replay one, with its schedule and the SMs' logs
python -m tests.support.faults 0 100 --smp-counts   # also print each seed's request counts
"""
