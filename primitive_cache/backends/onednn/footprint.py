def of_plan(choices, steps, sweeps):
    return 1
