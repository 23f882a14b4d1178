"""Stopping a real transaction on Postgres inside its COMMIT, so that a fault can strike there."""

import contextlib

import psycopg

from tests.support.processes import wait_until

# A deferred trigger runs during COMMIT. This one waits for whoever has locked its event's action.
_TRIGGER = """
CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN PERFORM pg_advisory_xact_lock_shared(1, hashtext(NEW.action)); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON events DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION pause()
"""
_PAUSED = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"


class Commits:
    def __init__(self, database_url):
        self._url, self._paused = database_url, []
        with psycopg.connect(database_url) as connection:
            connection.execute(_TRIGGER)

    @contextlib.contextmanager
    def pausing(self, actions):
        """Gives each action in turn, while a transaction that logs it waits in its COMMIT."""

        def in_turn():
            for action in actions:
                wait_until(lambda: holders[0].execute(_PAUSED).fetchone(), 600)
                self._paused.append(holders.pop(0))
                yield action
                self.let_go()

        with contextlib.ExitStack() as connections:
            holders = [connections.enter_context(self._holding(action)) for action in actions]
            yield in_turn()

    @contextlib.contextmanager
    def _holding(self, action):
        with contextlib.closing(psycopg.connect(self._url, autocommit=True)) as connection:
            connection.execute("SELECT pg_advisory_lock(1, hashtext(%s))", [action])
            yield connection

    def let_go(self):
        """The commit that is paused, if one is, goes on."""
        while self._paused:
            self._paused.pop().close()
