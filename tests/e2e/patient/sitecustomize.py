"""Python imports this as it starts, in the engines of tests that use `patient_engines`."""

from kvtier.engine.scheduler import policy

policy.worth_waiting = lambda *_: True
