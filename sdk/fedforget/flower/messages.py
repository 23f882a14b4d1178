"""The words that the strategy and the nodes share."""

from flwr.app import Error

RECORD = "fedforget"
IDENTIFY, SERVE = "query.fedforget_identify", "query.fedforget_serve"

# The reason in the error reply of a node that has nothing to train on. It is no failure.
SITTING_OUT = "This node sits the round out: all of its records are being forgotten."


def is_sitting_out(error: object) -> bool:
    return isinstance(error, Error) and SITTING_OUT in (error.reason or "")
