"""Sites' agents as threads of the test's own process."""

import contextlib
import threading

from fedforget.agent import SiteAgent


def agent_for(server, model, client, records, ids=None, kind=SiteAgent, **options):
    token = server.service.create_token("site", models=[model.name], client=client).token
    return kind(records, ids, url=server.url, token=token, **options)


@contextlib.contextmanager
def serving(*agents):
    stop = threading.Event()

    def serve(agent):
        while not stop.is_set():
            agent.work_once(wait=0.2)

    threads = [threading.Thread(target=serve, args=[agent], daemon=True) for agent in agents]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
