"How often the guard raises a false alarm, and how many faults it names. `make scorecard` runs it."
