def of_plan(choices, steps, sweeps):
    return 1


def of_primitive(kind, implementation):
    return 40000
