"""Flower's own link state and grid, with ClientApps in one thread of this process.

That is its simulation with a single actor, less Ray, which takes half a minute to start.
"""

import contextlib
import copy
import secrets
import threading
import uuid

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, ErrorCode
from flwr.proto.task_pb2 import Task
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.server.superlink.linkstate.in_memory_linkstate import RunRecord
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

from fedforget.flower.messages import SERVE


class DeployedGrid(InMemoryGrid):
    """Under this name, fedforget does not take it for a simulation."""


class Link(contextlib.AbstractContextManager):
    def __init__(self, app, *, is_simulated=False, serves_at_once=False):
        """With `serves_at_once`, the nodes serve a job side by side, as deployed ones do."""
        states = LinkStateFactory(
            FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory()
        )
        run = Run.create_empty(1)
        run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.app, self.state, self.contexts, self.crashes = app, states.state(), {}, []
        self.state.run_ids[1], self.state.task_store[1] = RunRecord(run), Task(task_id=1, run_id=1)
        self.grid = (InMemoryGrid if is_simulated else DeployedGrid)(states, pull_interval=0.01)
        self.grid.set_run(run)
        self._serves_at_once, self._closed = serves_at_once, threading.Event()
        threading.Thread(target=self._deliver, daemon=True).start()

    def add_node(self, config, *, listed_for=3600):
        """With no `config` the node is dead, but Flower lists it for that many seconds more."""
        node = self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, secrets.token_bytes(32), 30)
        if config is not None:
            self.contexts[node] = Context(1, node, config, RecordDict(), {})
        self.state.acknowledge_node_heartbeat(node, listed_for / 2)
        return node

    def _deliver(self):
        while not self._closed.wait(0.01):
            for node, context in list(self.contexts.items()):
                for message in self.state.get_message_ins(node, 1):
                    if self._serves_at_once and message.metadata.message_type == SERVE:
                        threading.Thread(target=self._answer, args=[message, context]).start()
                    else:
                        self._answer(message, context)

    def _answer(self, message, context):
        try:
            reply = self.app(copy.deepcopy(message), context)  # a mod may change its message
        except Exception as error:
            self.crashes.append(error)
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))
            reply = Message(failure, reply_to=message)
        reply.metadata.__dict__["_message_id"] = str(uuid.uuid4())
        self.state.store_message_res(reply)

    def __exit__(self, *_):
        self._closed.set()
