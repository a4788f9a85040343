"""Python imports this as it starts, in the engines of tests that use `patient_engines`."""

from kvtier.vllm.pace import Pace

Pace.worth_waiting = lambda *_: True
